//! Operations whose every row of output comes from a row or a few of input.

use super::array::RowIndex;
use super::{Deviation, Exact, F16_STEP, F16_UNIT, F32_UNIT, Node, SAMPLED_ROWS, sum_slack};

/// A few roundings, and a library's or a vector unit's exponential.
const FUNCTION_SLACK: f64 = 256.0 * F32_UNIT;

fn copied(value: f64) -> Exact {
    Exact { value, size: value.abs(), slack: 0.0 }
}

fn near(value: f64, size: f64) -> Exact {
    Exact { value, size, slack: size * FUNCTION_SLACK }
}

fn relative(value: f64) -> Exact {
    near(value, value.abs())
}

fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

/// The CPU looks it up in a table from F16 to F16.
fn gelu(x: f64) -> Exact {
    let value = 0.5 * x * (1.0 + ((2.0 / std::f64::consts::PI).sqrt() * (x + 0.044715 * x.powi(3))).tanh());
    Exact { value, size: x.abs(), slack: 4.0 * F16_UNIT * x.abs() + 2.0 * F16_STEP }
}

fn scaled(exact: Exact, by: f64) -> Exact {
    Exact { value: exact.value * by, size: exact.size * by.abs(), slack: exact.slack * by.abs() }
}

fn function_of_one(node: &Node, x: f64) -> Option<Exact> {
    Some(match node.operation {
        "SCALE" => near(x * node.float(0) + node.float(1), (x * node.float(0)).abs() + node.float(1).abs()),
        "CLAMP" => copied(x.max(node.float(0)).min(node.float(1))),
        "NEG" => copied(-x),
        "RELU" => copied(x.max(0.0)),
        "SQR" => relative(x * x),
        "SQRT" => relative(x.sqrt()),
        "EXP" => relative(x.exp()),
        "TANH" => near(x.tanh(), 1.0),
        "SIGMOID" => near(sigmoid(x), 1.0),
        "SOFTPLUS" => near(x.max(0.0) + (-x.abs()).exp().ln_1p(), 1.0 + x.abs()),
        "SILU" => near(x * sigmoid(x), x.abs()),
        "GELU" => gelu(x),
        _ => return None,
    })
}

fn function_of_two(node: &Node, x: f64, y: f64) -> Option<Exact> {
    Some(match node.operation {
        "ADD" | "ADD_ID" => near(x + y, x.abs() + y.abs()),
        "SUB" => near(x - y, x.abs() + y.abs()),
        "MUL" => relative(x * y),
        "DIV" => relative(x / y),
        "REGLU" => relative(x.max(0.0) * y),
        "SWIGLU" => near(x * sigmoid(x) * y, (x * y).abs()),
        "GEGLU" => scaled(gelu(x), y),
        "SWIGLU_OAI" => {
            let (steepness, limit) = (node.float(2), node.float(3));
            let (x, y) = (x.min(limit), y.max(-limit).min(limit));
            near(x * sigmoid(steepness * x) * (y + 1.0), x.abs() * (y.abs() + 1.0))
        }
        _ => return None,
    })
}

fn sum(terms: impl ExactSizeIterator<Item = f64>) -> Exact {
    let slack = sum_slack(terms.len());
    let (value, size) = terms.fold((0.0, 0.0), |(value, size), term: f64| (value + term, size + term.abs()));
    Exact { value, size, slack: size * slack }
}

fn norm(node: &Node, row: &[f64]) -> Vec<Exact> {
    let (length, epsilon) = (row.len() as f64, node.float(0));
    let (mean, mean_size) = match node.operation {
        "NORM" => (row.iter().sum::<f64>() / length, row.iter().map(|x| x.abs()).sum::<f64>() / length),
        _ => (0.0, 0.0),
    };
    let squares: f64 = row.iter().map(|x| (x - mean).powi(2)).sum();
    let divisor =
        if node.operation == "L2_NORM" { squares.sqrt().max(epsilon) } else { (squares / length + epsilon).sqrt() };
    let exact = |x: &f64| {
        let size = (x.abs() + mean_size) / divisor;
        Exact { value: (x - mean) / divisor, size, slack: size * (FUNCTION_SLACK + sum_slack(row.len())) }
    };
    row.iter().map(exact).collect()
}

/// The values from a place on, counted through the whole input, whose shape may be another.
fn stretch(node: &Node, [first, second, third]: RowIndex) -> Vec<f64> {
    let (input, [length, rows, planes, _]) = (&node.inputs[0], node.output.shape);
    let start = length * (first + rows * (second + planes * third));
    let rows = (start / input.shape[0]..input.rows()).flat_map(|row| input.row(input.index_of(row)));
    rows.skip(start % input.shape[0]).take(length).collect()
}

fn concatenated(node: &Node, mut index: RowIndex) -> Option<Vec<f64>> {
    let [one, other] = &node.inputs[..] else { return None };
    let Some(axis) = (node.parameters[0] as usize).checked_sub(1) else {
        return Some([one.row(index), other.row(index)].concat());
    };
    let Some(rest) = index[axis].checked_sub(one.shape[axis + 1]) else { return Some(one.row(index)) };
    index[axis] = rest;
    Some(other.row(index))
}

pub fn exact(node: &Node, index @ [first, second, third]: RowIndex) -> Option<Vec<Exact>> {
    let all_copied = |values: Vec<f64>| Some(values.into_iter().map(copied).collect());
    let paired =
        |x: &[f64], y: &[f64]| x.iter().zip(y.iter().cycle()).map(|(x, y)| function_of_two(node, *x, *y)).collect();
    match (node.operation, &node.inputs[..]) {
        ("CPY" | "CONT" | "DUP", [input, ..])
            if input.stored_as.name != "i32" && node.output.stored_as.name != "i32" =>
        {
            all_copied(stretch(node, index))
        }
        ("CONCAT", _) => all_copied(concatenated(node, index)?),
        ("REPEAT", [input]) => all_copied(input.row(index).into_iter().cycle().take(node.output.shape[0]).collect()),
        ("GET_ROWS", [table, ids]) => {
            // A device may take quantized values through F16.
            let slack = if node.is_coarse && table.stored_as.block > 1 { 8.0 * F16_UNIT } else { 0.0 };
            let row = table.row([ids.row([second, third, 0])[first] as usize, second, third]);
            let size = row.iter().fold(0.0, |most, value| value.abs().max(most));
            Some(row.into_iter().map(|value| Exact { value, size, slack: size * (slack + FUNCTION_SLACK) }).collect())
        }
        ("RMS_NORM" | "NORM" | "L2_NORM", [input]) => Some(norm(node, &input.row(index))),
        ("SUM_ROWS", [input]) => Some(vec![sum(input.row(index).into_iter())]),
        ("SSM_CONV", [input, kernels]) => {
            let channel = |channel: usize| {
                let (window, kernel) = (input.row([channel, second, 0]), kernels.row([channel, 0, 0]));
                sum(kernel.iter().zip(&window[first..]).map(|(weight, x)| weight * x))
            };
            Some((0..node.output.shape[0]).map(channel).collect())
        }
        ("ADD_ID", [input, biases, ids]) => {
            paired(&input.row(index), &biases.row([ids.row([second, 0, 0])[first] as usize, 0, 0]))
        }
        // Without a second input, the gate is one half of each row.
        (name, [both]) if name.contains("GLU") => {
            let row = both.row(index);
            let (one, other) = row.split_at(row.len() / 2);
            if node.parameters[1] == 0 { paired(one, other) } else { paired(other, one) }
        }
        (_, [input]) if input.shape == node.output.shape => {
            input.row(index).into_iter().map(|x| function_of_one(node, x)).collect()
        }
        (_, [x, y]) if x.shape == node.output.shape && function_of_two(node, 1.0, 1.0).is_some() => {
            paired(&x.row(index), &y.row(index))
        }
        _ => None,
    }
}

/// Only the rows that it writes are looked at, since its output is a whole cache.
pub fn set_rows(node: &Node) -> Option<Deviation> {
    let [input, places, ..] = &node.inputs[..] else { return None };
    let check = |row: usize| {
        let index @ [first, second, third] = input.index_of(row);
        let written = node.output.row([places.row([second, third, 0])[first] as usize, second, third]);
        node.compare(&written, &input.row(index).into_iter().map(copied).collect::<Vec<_>>())
    };
    node.sample(input.rows(), SAMPLED_ROWS).into_iter().map(check).reduce(Deviation::worse)
}
