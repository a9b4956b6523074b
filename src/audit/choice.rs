//! Operations that give places in a row. Between equal values, any order is right.

use super::{Checker, Exact, Node};

/// The row's places by rising value, or `None` where NaN leaves them no order.
fn rising(row: &[f64]) -> Option<Vec<usize>> {
    let mut places: Vec<usize> = (0..row.len()).collect();
    places.sort_by(|one, other| row[*one].total_cmp(&row[*other]));
    row.iter().all(|value| !value.is_nan()).then_some(places)
}

/// Expects the place that was given wherever `fits` takes it at its rank and it is new, and else the best one.
fn expected(given: Vec<f64>, best: &[usize], fits: impl Fn(usize, usize) -> bool) -> Vec<Exact> {
    let mut unseen = vec![true; best.len()];
    let expect = |(rank, given): (usize, f64)| {
        let is_new = given >= 0.0 && unseen.get_mut(given as usize).is_some_and(std::mem::take);
        let value = match best[rank] as f64 {
            _ if is_new && fits(rank, given as usize) => given,
            best if best == given => -1.0,
            best => best,
        };
        Exact { value, size: 1.0, slack: 0.5 }
    };
    given.into_iter().enumerate().map(expect).collect()
}

pub fn argsort(node: &Node, checker: &mut Checker) -> Option<()> {
    let sign = if node.parameters[0] == 0 { 1.0 } else { -1.0 };
    checker.rows(node, |index| {
        let row: Vec<f64> = node.inputs[0].row(index).into_iter().map(|value| sign * value).collect();
        let best = rising(&row)?;
        Some(expected(node.output.row(index), &best, |rank, place| row[place] == row[best[rank]]))
    })
}

/// The places may come in any order.
pub fn top_k(node: &Node, checker: &mut Checker) -> Option<()> {
    checker.rows(node, |index| {
        let row: Vec<f64> = node.inputs[0].row(index).into_iter().map(|value| -value).collect();
        let best = rising(&row)?;
        let last = row[*best.get(node.output.shape[0] - 1)?];
        Some(expected(node.output.row(index), &best, |_, place| row[place] <= last))
    })
}
