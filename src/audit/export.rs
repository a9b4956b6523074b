//! A thorough look at a wrong node: where its errors lie, and what a program should expect of it.

use std::collections::BTreeMap;

use super::checker::Value;
use super::{Checker, Node};
use crate::result::{ErrorMap, Expected, Region};

const MAP_CELLS: [usize; 2] = [96, 48];
const MAX_EXPECTED: usize = 50_000;

pub struct Mistakes {
    pub map: ErrorMap,
    /// The wrong values first.
    pub expected: Vec<Expected>,
}

impl Value {
    fn excess(&self) -> f64 {
        self.exact.deviation(self.computed).excess()
    }
}

/// Cells that touch are joined, along a row and then downwards, so that a wrong tile or column is one region.
fn regions(wrong: &[Value], size: [usize; 2]) -> Vec<Region> {
    let cell_size = [0, 1].map(|axis| size[axis].div_ceil(MAP_CELLS[axis]));
    let cell = |axis: usize, at: usize| {
        let first = at - at % cell_size[axis];
        [first, (first + cell_size[axis]).min(size[axis]) - 1]
    };
    let mut cells = BTreeMap::new();
    for value in wrong {
        let worst: &mut f32 = cells.entry((cell(1, value.row), cell(0, value.column))).or_default();
        *worst = worst.max(value.excess().min(f32::MAX.into()) as f32);
    }
    let mut regions: Vec<_> =
        cells.into_iter().map(|((rows, columns), excess)| Region { columns, rows, excess }).collect();
    regions.dedup_by(|next, last| last.joins(next));
    regions.sort_by_key(|region| (region.columns, region.rows));
    regions.dedup_by(|next, last| last.joins(next));
    regions
}

impl Region {
    /// Takes in a region that goes on from this one, to the right or below.
    fn joins(&mut self, next: &Region) -> bool {
        let goes_on = (self.rows == next.rows && self.columns[1] + 1 == next.columns[0])
            || (self.columns == next.columns && self.rows[1] + 1 == next.rows[0]);
        if goes_on {
            (self.columns[1], self.rows[1]) = (next.columns[1], next.rows[1]);
            self.excess = self.excess.max(next.excess);
        }
        goes_on
    }
}

impl Checker {
    /// Has `check` look at as much of the node as it can afford. `None` where no single value is over its limit.
    pub fn mistakes(&mut self, node: &Node, check: impl FnOnce(&mut Checker)) -> Option<Mistakes> {
        self.values = Some(Vec::new());
        check(self);
        let mut values = self.values.take()?;
        values.retain(|value| value.exact.is_binding());
        values.sort_by_cached_key(|value| value.excess() <= 1.0);
        let wrong = &values[..values.partition_point(|value| value.excess() > 1.0)];
        let span = |along: fn(&Value) -> usize| Some([wrong.iter().map(along).min()?, wrong.iter().map(along).max()?]);
        let size = [node.output.shape[0], node.output.rows()];
        let map = ErrorMap {
            checked: values.len(),
            wrong: wrong.len(),
            columns: span(|value| value.column)?,
            rows: span(|value| value.row)?,
            size,
            regions: regions(wrong, size),
        };
        let expected = |Value { row, column, exact, .. }: &Value| Expected {
            row: *row,
            column: *column,
            value: exact.value,
            slack: exact.allowance(),
        };
        Some(Mistakes { map, expected: values.iter().take(MAX_EXPECTED).map(expected).collect() })
    }
}
