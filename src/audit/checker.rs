//! Holds computed values against exact ones, and keeps the worst.

use super::array::RowIndex;
use super::product::Projections;
use super::{BF16_UNIT, Exact, F16_STEP, F16_UNIT, F32_UNIT, Node, declarations};
use crate::model::TensorType;

/// Below this, F32 results may be flushed to zero.
const NEGLIGIBLE: f64 = 1e-30;
const LARGEST_F16: f64 = 65504.0;
const SAMPLED_ROWS: usize = 12;
/// A thorough check takes about this many values, beside its samples.
const THOROUGH_VALUES: usize = 1 << 20;

/// The value of a node that is furthest over, or nearest to, its limit.
#[derive(Clone, Copy, Debug)]
pub struct Deviation {
    pub error: f64,
    pub limit: f64,
    pub rounding: &'static str,
}

/// One value of the output, as a thorough check saw it.
pub(super) struct Value {
    pub row: usize,
    pub column: usize,
    pub computed: f64,
    pub exact: Exact,
}

#[derive(Default)]
pub struct Checker {
    pub(super) projections: Projections,
    pub(super) worst: Deviation,
    /// Present during a thorough check.
    pub(super) values: Option<Vec<Value>>,
}

impl Checker {
    /// `None` for an operation, or a form of one, that has no declaration.
    pub fn check(&mut self, node: &Node) -> Option<Deviation> {
        self.worst = Deviation::default();
        declarations::of(node)?(node, self).map(|()| self.worst)
    }

    /// Which of `count` parts of the output to check, where each has `length` values.
    pub(super) fn sample(&self, node: &Node, count: usize, most: usize, length: usize) -> Vec<usize> {
        let mut chosen = node.sample(count, most);
        if self.values.is_some() {
            chosen.extend((0..count).step_by((count * length).div_ceil(THOROUGH_VALUES)));
            chosen.sort_unstable();
            chosen.dedup();
        }
        chosen
    }

    pub(super) fn sample_rows(&self, node: &Node, count: usize) -> Vec<usize> {
        self.sample(node, count, SAMPLED_ROWS, node.output.shape[0])
    }

    /// Holds some rows of the output against `exact`.
    pub(super) fn rows(&mut self, node: &Node, exact: impl Fn(RowIndex) -> Option<Vec<Exact>>) -> Option<()> {
        for row in self.sample_rows(node, node.output.rows()) {
            let index = node.output.index_of(row);
            self.hold(node, row * node.output.shape[0], &node.output.row(index), &mut exact(index)?);
        }
        Some(())
    }

    /// For values from the output's `first` on. It allows for the type that they are stored in.
    pub(super) fn hold(&mut self, node: &Node, first: usize, computed: &[f64], exact: &mut [Exact]) {
        allow_for_storing(node.output.stored_as, exact);
        for (computed, exact) in computed.iter().zip(&*exact) {
            // This spares most values their divisions.
            if !((computed - exact.value).abs() * self.worst.limit).le(&(self.worst.error * exact.slack)) {
                self.worst = self.worst.worse(exact.deviation(*computed));
            }
        }
        self.keep(node, first, computed, exact);
    }

    pub(super) fn keep(&mut self, node: &Node, first: usize, computed: &[f64], exact: &[Exact]) {
        let Some(values) = &mut self.values else { return };
        let length = node.output.shape[0];
        let value = |(at, (&computed, &exact))| Value { row: at / length, column: at % length, computed, exact };
        values.extend((first..).zip(computed.iter().zip(exact)).map(value));
    }
}

fn allow_for_storing(stored_as: TensorType, exact: &mut [Exact]) {
    if stored_as.bits == TensorType::F32.bits {
        return;
    }
    for block in exact.chunks_mut(stored_as.block as usize) {
        let largest = block.iter().map(|it| it.value.abs()).fold(0.0, f64::max);
        let storing = match stored_as.block {
            1 if stored_as.id == TensorType::BF16.id => 2.0 * BF16_UNIT * largest,
            _ if largest > LARGEST_F16 => f64::INFINITY,
            1 => 2.0 * F16_UNIT * largest + F16_STEP,
            // One step of its grid, which need not be even or reach both ends, and whose scale is an F16.
            _ => largest / 2f64.powi(stored_as.bits as i32 - 2) + 256.0 * F16_STEP,
        };
        block.iter_mut().for_each(|it| (it.slack, it.size) = (it.slack + storing, it.size.max(largest)));
    }
}

impl Exact {
    /// What is infinite or NaN in exact arithmetic is the fault of an earlier node.
    pub(super) fn is_binding(self) -> bool {
        (self.value as f32).is_finite() && self.slack.is_finite()
    }

    pub(super) fn allowance(self) -> f64 {
        self.slack + NEGLIGIBLE
    }

    pub(super) fn deviation(self, computed: f64) -> Deviation {
        if computed == self.value || !self.is_binding() {
            return Deviation::default();
        }
        let size = self.size.max(self.slack) + NEGLIGIBLE;
        let error = ((computed - self.value).abs() / size).min(f64::from(f32::MAX));
        Deviation { error, limit: self.allowance() / size, ..Deviation::default() }
    }
}

impl Default for Deviation {
    fn default() -> Deviation {
        Deviation { error: 0.0, limit: F32_UNIT, rounding: "f32" }
    }
}

impl Deviation {
    pub fn excess(self) -> f64 {
        self.error / self.limit
    }

    pub(super) fn worse(self, other: Deviation) -> Deviation {
        if other.excess() > self.excess() { other } else { self }
    }
}
