//! The operations that have an exact reference, each declared once.

use std::ops::RangeInclusive;

use super::rows::{self, gated, gelu, of_one, of_two, sigmoid};
use super::{Checker, Exact, Node, attention, choice, product, recurrent};

/// `None` for a form of the operation that it doesn't know.
type Check = fn(&Node, &mut Checker) -> Option<()>;

/// ggml gives an operation new meanings by further inputs and parameters, so a node with more of them is undeclared.
pub fn of(node: &Node) -> Option<Check> {
    let (inputs, parameters, check) = declaration(node.operation)?;
    let is_known = inputs.contains(&node.inputs.len()) && node.parameters[parameters..].iter().all(|it| *it == 0);
    is_known.then_some(check)
}

/// How many inputs it takes, how many parameters it knows, and its check.
fn declaration(operation: &str) -> Option<(RangeInclusive<usize>, usize, Check)> {
    Some(match operation {
        "MUL_MAT" => (2..=2, 4, product::check),
        "MUL_MAT_ID" => (3..=3, 4, product::check),
        "FLASH_ATTN_EXT" => (4..=5, 5, attention::flash),
        "SOFT_MAX" => (1..=3, 2, attention::soft_max),
        "ROPE" => (2..=3, 15, attention::rope),
        "SSM_CONV" => (2..=2, 0, recurrent::convolution),
        "SSM_SCAN" => (7..=7, 1, recurrent::scan),
        "RWKV_WKV7" => (7..=7, 0, recurrent::wkv7),
        "GATED_DELTA_NET" => (6..=6, 1, recurrent::delta_net),
        "ARGSORT" => (1..=1, 1, choice::argsort),
        "TOP_K" => (1..=1, 0, choice::top_k),
        "RMS_NORM" | "NORM" | "L2_NORM" => (1..=1, 1, rows::norm),
        "SUM_ROWS" => (1..=1, 0, rows::sum_rows),
        "GET_ROWS" => (2..=2, 0, rows::get_rows),
        "SET_ROWS" => (2..=3, 0, rows::set_rows),
        "CPY" | "CONT" | "DUP" => (1..=2, 0, rows::copy),
        "CONCAT" => (2..=2, 1, rows::concat),
        "REPEAT" => (1..=1, 0, rows::repeat),
        "ADD_ID" => (3..=3, 0, rows::add_id),
        "ADD" => (2..=2, 0, |n, c| of_two(n, c, |x, y| Exact::near(x + y, x.abs() + y.abs()))),
        "SUB" => (2..=2, 0, |n, c| of_two(n, c, |x, y| Exact::near(x - y, x.abs() + y.abs()))),
        "MUL" => (2..=2, 0, |n, c| of_two(n, c, |x, y| Exact::relative(x * y))),
        "DIV" => (2..=2, 0, |n, c| of_two(n, c, |x, y| Exact::relative(x / y))),
        "REGLU" => (1..=2, 2, |n, c| gated(n, c, |x, y| Exact::relative(x.max(0.0) * y))),
        "SWIGLU" => (1..=2, 2, |n, c| gated(n, c, |x, y| Exact::near(x * sigmoid(x) * y, (x * y).abs()))),
        "GEGLU" => (1..=2, 2, |n, c| gated(n, c, gelu)),
        "SWIGLU_OAI" => (1..=2, 4, rows::clamped_swiglu),
        "SCALE" => (1..=1, 2, rows::scale),
        "CLAMP" => (1..=1, 2, |n, c| of_one(n, c, |x| Exact::copied(x.max(n.float(0)).min(n.float(1))))),
        "SQR" => (1..=1, 0, |n, c| of_one(n, c, |x| Exact::relative(x * x))),
        "SQRT" => (1..=1, 0, |n, c| of_one(n, c, |x| Exact::relative(x.sqrt()))),
        "NEG" => (1..=1, 1, |n, c| of_one(n, c, |x| Exact::copied(-x))),
        "RELU" => (1..=1, 1, |n, c| of_one(n, c, |x| Exact::copied(x.max(0.0)))),
        "EXP" => (1..=1, 1, |n, c| of_one(n, c, |x| Exact::relative(x.exp()))),
        "TANH" => (1..=1, 1, |n, c| of_one(n, c, |x| Exact::near(x.tanh(), 1.0))),
        "SIGMOID" => (1..=1, 1, |n, c| of_one(n, c, |x| Exact::near(sigmoid(x), 1.0))),
        "SOFTPLUS" => (1..=1, 1, |n, c| of_one(n, c, |x| Exact::near(rows::softplus(x), 1.0 + x.abs()))),
        "SILU" => (1..=1, 1, |n, c| of_one(n, c, |x| Exact::near(x * sigmoid(x), x.abs()))),
        "GELU" => (1..=1, 1, |n, c| of_one(n, c, |x| gelu(x, 1.0))),
        _ => return None,
    })
}
