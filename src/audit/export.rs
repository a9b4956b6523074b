//! A thorough look at a wrong node: where its errors lie, and what a program should expect of it.

use std::collections::BTreeMap;

use super::checker::Value;
use super::{Checker, Node};
use crate::result::{ErrorMap, Expected};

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
        let cell_size = [0, 1].map(|axis| size[axis].div_ceil(MAP_CELLS[axis]));
        let mut cells = BTreeMap::new();
        for value in wrong {
            let worst: &mut f32 = cells.entry((value.column / cell_size[0], value.row / cell_size[1])).or_default();
            *worst = worst.max(value.excess().min(f32::MAX.into()) as f32);
        }
        let map = ErrorMap {
            checked: values.len(),
            wrong: wrong.len(),
            columns: span(|value| value.column)?,
            rows: span(|value| value.row)?,
            size,
            cell_size,
            cells: cells.into_iter().map(|((column, row), excess)| (column, row, excess)).collect(),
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
