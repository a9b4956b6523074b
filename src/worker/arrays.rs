//! A graph's tensors as the audit reads them, and its verdicts as the parent does.

use std::borrow::Cow;

use super::binding::TensorRef;
use crate::audit::{Array, Deviation, Node};
use crate::case::fingerprint;
use crate::model::TensorType;
use crate::result::Checked;

pub fn array<'a>(tensor: &TensorRef, read: impl Fn(usize, usize) -> Cow<'a, [u8]> + 'a) -> Option<Array<'a>> {
    let stored_as = TensorType::named(tensor.element_type).filter(|it| Array::is_readable(*it))?;
    let dequantize = tensor.dequantizer(stored_as);
    (!tensor.shape.contains(&0) && (!stored_as.is_coded() || dequantize.is_some())).then(|| Array {
        stored_as,
        shape: tensor.shape.map(|length| length as usize),
        strides: tensor.strides,
        // Two views of one weight are two matrices.
        weight: tensor.weight_behind().map(|name| fingerprint(&(name, tensor.offset(), tensor.strides))),
        read: Box::new(read),
        dequantize: Box::new(move |bytes, values| dequantize.iter().for_each(|it| it(bytes, values))),
    })
}

/// The tensor's layout over a copy of its bytes.
pub fn array_of_copy<'a>(tensor: &TensorRef, bytes: &'a [u8]) -> Option<Array<'a>> {
    array(tensor, |start, length| bytes[start..][..length].into())
}

/// Reads from the tensor itself, piece by piece.
pub fn array_in_place<'a>(tensor: &'a TensorRef) -> Option<Array<'a>> {
    array(tensor, |start, length| tensor.bytes(start, length))
}

pub fn node<'a>(tensor: &'a TensorRef, inputs: Vec<Array<'a>>, output: Array<'a>, seed: u64) -> Node<'a> {
    // Other processors sum in F16, or have libraries that do. A fork rounds in ways of its own.
    let is_coarse = !tensor.backend().starts_with("CPU") || !cfg!(target_arch = "x86_64") || tensor.is_of_older_fork();
    Node { operation: tensor.operation, inputs, output, parameters: tensor.parameters(), is_coarse, seed }
}

/// The type that chooses the node's kernel.
pub fn kernel_type<'a>(node: &TensorRef<'a>, arguments: &[TensorRef<'a>]) -> &'a str {
    let chooser = match node.operation {
        "MUL_MAT" | "MUL_MAT_ID" | "GET_ROWS" => arguments.first(),
        "FLASH_ATTN_EXT" => arguments.get(1),
        _ => None,
    };
    let name = chooser.unwrap_or(node).element_type;
    TensorType::named(name).map_or(name, |it| it.name)
}

pub fn checked(op: &str, node: &TensorRef, Deviation { error, limit, rounding }: Deviation) -> Checked {
    let arguments = node.arguments();
    let operands: Vec<String> = arguments.iter().map(|it| it.as_argument().to_string()).collect();
    Checked {
        op: op.into(),
        element_type: kernel_type(node, &arguments).into(),
        name: arguments.iter().find_map(TensorRef::weight_behind).unwrap_or(node.name).into(),
        error,
        limit,
        rounding: rounding.into(),
        operands: operands.join(", "),
        backend: node.backend().into(),
        nodes: 1,
    }
}
