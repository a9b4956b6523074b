//! Operations whose every row of output comes from a row or a few of input.

use super::{Checker, Exact, F16_STEP, F16_UNIT, FUNCTION_SLACK, Node, largest, sum_slack};
use crate::model::TensorType;

pub fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

pub fn softplus(x: f64) -> f64 {
    x.max(0.0) + (-x.abs()).exp().ln_1p()
}

/// Times `gain`. The CPU looks it up in a table from F16 to F16.
pub fn gelu(x: f64, gain: f64) -> Exact {
    let value = x * sigmoid(2.0 * (2.0 / std::f64::consts::PI).sqrt() * (x + 0.044715 * x.powi(3)));
    let slack = (4.0 * F16_UNIT * x.abs() + 2.0 * F16_STEP) * gain.abs();
    Exact { value: value * gain, size: (x * gain).abs(), slack }
}

pub fn sum(terms: impl ExactSizeIterator<Item = f64>) -> Exact {
    let slack = sum_slack(terms.len());
    let (value, size) = terms.fold((0.0, 0.0), |(value, size), term: f64| (value + term, size + term.abs()));
    Exact { value, size, slack: size * slack }
}

fn all_copied(values: impl IntoIterator<Item = f64>) -> Option<Vec<Exact>> {
    Some(values.into_iter().map(Exact::copied).collect())
}

/// `y` repeats where it is shorter.
fn paired(x: &[f64], y: &[f64], function: impl Fn(f64, f64) -> Exact) -> Option<Vec<Exact>> {
    let mut exact = Vec::with_capacity(x.len());
    x.chunks(y.len()).for_each(|x| exact.extend(x.iter().zip(y).map(|(x, y)| function(*x, *y))));
    Some(exact)
}

pub fn of_one(node: &Node, checker: &mut Checker, function: impl Fn(f64) -> Exact) -> Option<()> {
    let input = node.inputs.first().filter(|input| input.shape == node.output.shape)?;
    checker.rows(node, |index| Some(input.row(index).into_iter().map(&function).collect()))
}

pub fn of_two(node: &Node, checker: &mut Checker, function: impl Fn(f64, f64) -> Exact) -> Option<()> {
    let x = node.inputs.first().filter(|input| input.shape == node.output.shape)?;
    checker.rows(node, |index| paired(&x.row(index), &node.inputs[1].row(index), &function))
}

/// Without a second input, the gate is one half of each row.
pub fn gated(node: &Node, checker: &mut Checker, function: impl Fn(f64, f64) -> Exact) -> Option<()> {
    let [both] = &node.inputs[..] else { return of_two(node, checker, function) };
    checker.rows(node, |index| {
        let row = both.row(index);
        let (one, other) = row.split_at(row.len() / 2);
        if node.parameters[1] == 0 { paired(one, other, &function) } else { paired(other, one, &function) }
    })
}

pub fn clamped_swiglu(node: &Node, checker: &mut Checker) -> Option<()> {
    let (steepness, limit) = (node.float(2), node.float(3));
    gated(node, checker, |x, y| {
        let (x, y) = (x.min(limit), y.max(-limit).min(limit));
        Exact::near(x * sigmoid(steepness * x) * (y + 1.0), x.abs() * (y.abs() + 1.0))
    })
}

pub fn scale(node: &Node, checker: &mut Checker) -> Option<()> {
    let (factor, bias) = (node.float(0), node.float(1));
    of_one(node, checker, |x| Exact::near(x * factor + bias, (x * factor).abs() + bias.abs()))
}

pub fn add_id(node: &Node, checker: &mut Checker) -> Option<()> {
    let [input, biases, ids] = &node.inputs[..] else { return None };
    checker.rows(node, |index @ [slot, token, _]| {
        let bias = biases.row([ids.at([token, 0, 0], slot) as usize, 0, 0]);
        paired(&input.row(index), &bias, |x, y| Exact::near(x + y, x.abs() + y.abs()))
    })
}

pub fn sum_rows(node: &Node, checker: &mut Checker) -> Option<()> {
    checker.rows(node, |index| Some(vec![sum(node.inputs[0].row(index).into_iter())]))
}

pub fn norm(node: &Node, checker: &mut Checker) -> Option<()> {
    checker.rows(node, |index| {
        let row = node.inputs[0].row(index);
        let (length, epsilon) = (row.len() as f64, node.float(0));
        let (mean, mean_size) = match node.operation {
            "NORM" => (row.iter().sum::<f64>() / length, row.iter().map(|x| x.abs()).sum::<f64>() / length),
            _ => (0.0, 0.0),
        };
        let squares: f64 = row.iter().map(|x| (x - mean).powi(2)).sum();
        let divisor = match node.operation {
            "L2_NORM" => squares.sqrt().max(epsilon),
            _ => (squares / length + epsilon).sqrt(),
        };
        // A backend may take the variance as the mean square less the squared mean, which cancels.
        let slack = FUNCTION_SLACK + sum_slack(row.len()) * (1.0 + (mean / divisor).powi(2));
        let gain = divisor.recip();
        let exact = |x: &f64| {
            let size = (x.abs() + mean_size) * gain;
            Exact { value: (x - mean) * gain, size, slack: size * slack }
        };
        Some(row.iter().map(exact).collect())
    })
}

/// The input may have another shape, so its values are counted through.
pub fn copy(node: &Node, checker: &mut Checker) -> Option<()> {
    let (input, length) = (&node.inputs[0], node.output.shape[0]);
    let is_whole = |stored_as| stored_as == TensorType::I32;
    (is_whole(input.stored_as) == is_whole(node.output.stored_as)).then_some(())?;
    checker.rows(node, |index| {
        let start = length * node.output.row_at(index);
        let rows = start / input.shape[0]..(start + length).div_ceil(input.shape[0]);
        let values = Vec::from_iter(rows.map(|row| input.row(input.index_of(row)))).concat();
        all_copied(values[start % input.shape[0]..][..length].iter().copied())
    })
}

pub fn concat(node: &Node, checker: &mut Checker) -> Option<()> {
    let [one, other] = &node.inputs[..] else { return None };
    checker.rows(node, |mut index| {
        let Some(axis) = (node.parameters[0] as usize).checked_sub(1) else {
            return all_copied([one.row(index), other.row(index)].concat());
        };
        let Some(rest) = index[axis].checked_sub(one.shape[axis + 1]) else { return all_copied(one.row(index)) };
        index[axis] = rest;
        all_copied(other.row(index))
    })
}

pub fn repeat(node: &Node, checker: &mut Checker) -> Option<()> {
    checker.rows(node, |index| all_copied(node.inputs[0].row(index).into_iter().cycle().take(node.output.shape[0])))
}

pub fn get_rows(node: &Node, checker: &mut Checker) -> Option<()> {
    let [table, ids] = &node.inputs[..] else { return None };
    // A device may take quantized values through F16.
    let (slack, floor) = match node.is_coarse && table.stored_as.block > 1 {
        true => (8.0 * F16_UNIT, F16_STEP),
        false => (FUNCTION_SLACK, 0.0),
    };
    checker.rows(node, |[first, second, third]| {
        let row = table.row([ids.at([second, third, 0], first) as usize, second, third]);
        let size = largest(&row);
        Some(row.into_iter().map(|value| Exact { value, size, slack: size * slack + floor }).collect())
    })
}

/// Only the rows that it writes are looked at, since its output is a whole cache.
pub fn set_rows(node: &Node, checker: &mut Checker) -> Option<()> {
    let [input, places, ..] = &node.inputs[..] else { return None };
    for row in checker.sample_rows(node, input.rows()) {
        let index @ [first, second, third] = input.index_of(row);
        let place = places.at([second, third, 0], first);
        let written = [place as usize, second, third];
        let start = node.output.row_at(written) * node.output.shape[0];
        checker.hold(node, start, &node.output.row(written), &mut all_copied(input.row(index))?);
    }
    Some(())
}
