//! Gathers each node's real inputs and output, inside a worker, and has them checked.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufReader, Read, Seek, SeekFrom};
use std::path::Path;

use super::binding::TensorRef;
use super::observed::Observer;
use super::trace::{argument, weight_name};
use crate::audit::{self, Array, Node, Projections};
use crate::model::{Header, TensorType};
use crate::result::{Audit, Checked, is_view};

/// Buffers that keep weights in a layout of their own, and can't give them back.
const REPACKED: [&str; 4] = ["REPACK", "AARCH64", "AMX", "KLEIDI"];

pub struct Auditor {
    pub audit: Audit,
    file: File,
    /// Where each weight starts in the file, which for a split model is its first part.
    offsets: HashMap<String, (u64, TensorType)>,
    projections: Projections,
    /// The inputs of the node in hand, as they were before it ran. Weights need no copy.
    copies: Vec<Option<Vec<u8>>>,
    nodes: u64,
}

fn computes(node: &TensorRef) -> bool {
    !node.is_leaf() && !is_view(&node.operation) && !node.shape.contains(&0)
}

/// The name of the weight that the tensor is, or is a view of.
fn weight_behind(tensor: &TensorRef) -> Option<String> {
    let whole = tensor.viewed().filter(|_| is_view(&tensor.operation));
    weight_name(whole.as_ref().unwrap_or(tensor)).map(String::from)
}

fn bytes_of(tensor: &TensorRef, start: usize, length: usize) -> Vec<u8> {
    let mut bytes = Vec::new();
    tensor.read(start, length, &mut bytes);
    bytes
}

fn array<'a>(
    tensor: &TensorRef,
    weight: Option<String>,
    read: impl Fn(usize, usize) -> Vec<u8> + 'a,
) -> Option<Array<'a>> {
    let stored_as = TensorType::named(&tensor.element_type).filter(|it| Array::is_readable(*it))?;
    let dequantize = tensor.dequantizer();
    (!tensor.shape.contains(&0) && (stored_as.block == 1 || dequantize.is_some())).then(|| Array {
        stored_as,
        shape: tensor.shape.map(|length| length as usize),
        strides: tensor.strides,
        weight,
        read: Box::new(read),
        dequantize: Box::new(move |bytes, values| dequantize.iter().for_each(|it| it(bytes, values))),
    })
}

impl Auditor {
    pub fn new(model: &Path) -> io::Result<Auditor> {
        let file = File::open(model)?;
        let header = Header::parse(BufReader::new(&file)).map_err(io::Error::other)?;
        let offsets = header.tensors.into_iter().map(|it| (it.name, (header.data_start + it.offset, it.stored_as)));
        let (audit, projections) = Default::default();
        Ok(Auditor { audit, file, offsets: offsets.collect(), projections, copies: Vec::new(), nodes: 0 })
    }

    fn check(&mut self, node: &TensorRef) -> Option<Checked> {
        let (arguments, copies, file) = (node.arguments(), std::mem::take(&mut self.copies), &self.file);
        let mut inputs = Vec::new();
        for (tensor, copy) in arguments.iter().zip(&copies) {
            let weight = weight_behind(tensor);
            let in_file = weight.as_ref().and_then(|name| self.offsets.get(name));
            let in_file = in_file.filter(|(_, stored_as)| stored_as.name.eq_ignore_ascii_case(&tensor.element_type));
            // Two views of one weight are two matrices.
            let weight = weight.map(|name| format!("{name} {}", tensor.offset()));
            inputs.push(match (copy, in_file) {
                (Some(bytes), _) => array(tensor, None, |start, length| bytes[start..][..length].to_vec()),
                (_, Some(&(offset, _))) => array(tensor, weight, move |start, length| {
                    let (mut file, mut bytes) = (file, vec![0; length]);
                    let at = SeekFrom::Start(offset + (tensor.offset() + start) as u64);
                    file.seek(at).and_then(|_| file.read_exact(&mut bytes)).expect("the model's file is still whole");
                    bytes
                }),
                _ if REPACKED.iter().any(|word| tensor.backend().contains(word)) => None,
                _ => array(tensor, weight, move |start, length| bytes_of(tensor, start, length)),
            }?);
        }
        // A cache is too large to fetch, and anything else is quicker in one piece.
        let whole = node.viewed().is_none().then(|| bytes_of(node, 0, usize::MAX));
        let read = |start, length| {
            whole.as_ref().map_or_else(|| bytes_of(node, start, length), |it| it[start..][..length].to_vec())
        };
        let backend = node.backend();
        let audited = Node {
            operation: &node.operation,
            inputs,
            output: array(node, None, read)?,
            parameters: node.parameters(),
            is_coarse: !backend.starts_with("CPU") || !cfg!(target_arch = "x86_64"),
            seed: self.nodes,
        };
        let deviation = audit::check(&audited, &mut self.projections)?;
        let typed = match node.operation.as_str() {
            "MUL_MAT" | "MUL_MAT_ID" | "GET_ROWS" => &arguments[0],
            "FLASH_ATTN_EXT" => &arguments[1],
            _ => node,
        };
        let operands: Vec<String> = arguments.iter().map(|it| argument(it).to_string()).collect();
        Some(Checked {
            op: node.operation.clone(),
            element_type: typed.element_type.to_lowercase(),
            name: arguments.iter().find_map(weight_behind).unwrap_or(node.name.clone()),
            error: deviation.error,
            limit: deviation.limit,
            rounding: deviation.rounding.into(),
            operands: operands.join(", "),
            backend,
            nodes: 1,
        })
    }
}

impl Observer for Auditor {
    fn before(&mut self, node: &TensorRef) {
        if computes(node) {
            let is_written = |place: usize| matches!((node.operation.as_str(), place), ("SET_ROWS", 2) | ("CPY", 1));
            let copy = |(place, tensor): (usize, &TensorRef)| {
                (!is_written(place) && weight_behind(tensor).is_none()).then(|| bytes_of(tensor, 0, usize::MAX))
            };
            self.copies = node.arguments().iter().enumerate().map(copy).collect();
        }
    }

    fn after(&mut self, node: &TensorRef) {
        if computes(node) {
            self.nodes += 1;
            match self.check(node) {
                Some(checked) => self.audit.add(checked),
                None => *self.audit.unchecked.entry(node.operation.clone()).or_default() += 1,
            }
        }
    }
}
