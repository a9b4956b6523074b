//! Gathers each node's real inputs and output, inside a worker, and has them checked.

use std::borrow::Cow;
use std::panic::{AssertUnwindSafe, catch_unwind};

use super::arrays::{self, array, array_in_place, array_of_copy};
use super::binding::TensorRef;
use super::observed::Observer;
use super::outbox;
use super::weight_file::WeightFile;
use crate::audit::{Array, Checker, Deviation, Node, Reference, has_reference};
use crate::result::{Audit, Layout, Operation};

/// Buffers that keep weights in a layout of their own, and can't give them back.
const REPACKED: [&str; 4] = ["REPACK", "AARCH64", "AMX", "KLEIDI"];
/// An export must leave room in a zip that GitHub accepts.
const MAX_EXPORTED_BYTES: usize = 16 << 20;

/// It lasts as long as its model, since summing up the weights costs more than a short run does.
pub struct Auditor {
    pub audit: Audit,
    weights: WeightFile,
    checker: Checker,
    exports: bool,
    /// The inputs of the node in hand, as they were before it ran, where it may overwrite them.
    copies: Vec<Option<Vec<u8>>>,
    nodes: u64,
}

/// Whether the node only writes this input, which is then a whole cache.
fn is_written(node: &TensorRef, place: usize) -> bool {
    matches!((node.operation, place), ("SET_ROWS", 2) | ("CPY", 1))
}

fn input<'a>(tensor: &'a TensorRef, copy: Option<&'a [u8]>, weights: &'a WeightFile) -> Option<Array<'a>> {
    let in_file = tensor.weight_behind().and_then(|name| weights.find(name, tensor.element_type));
    match (copy, in_file) {
        (Some(bytes), _) => array_of_copy(tensor, bytes),
        (_, Some(weight)) => array(tensor, move |start, length| weight.read(tensor.offset() + start, length).into()),
        _ if REPACKED.iter().any(|word| tensor.backend().contains(word)) => None,
        _ => array_in_place(tensor),
    }
}

fn whole_inputs<'a>(arguments: &[TensorRef], node: &Node<'a>) -> Vec<Cow<'a, [u8]>> {
    arguments.iter().zip(&node.inputs).map(|(tensor, array)| (array.read)(0, tensor.size())).collect()
}

/// By its declaration, or else against the CPU backend.
fn check(checker: &mut Checker, tensor: &TensorRef, arguments: &[TensorRef], node: &Node) -> Option<Deviation> {
    checker.check(node).or_else(|| {
        has_reference(node).then_some(())?;
        let reference = tensor.computed_on_cpu(&whole_inputs(arguments, node))?;
        Some(checker.compare(node, &array_of_copy(tensor, &reference)?, Reference::Cpu))
    })
}

fn layout(tensor: &TensorRef, is_saved: bool) -> Layout {
    let (element_type, buffer) = (tensor.element_type.to_lowercase(), tensor.backend().into());
    Layout { element_type, shape: tensor.shape, strides: tensor.strides, buffer, is_saved }
}

/// The operation without its verdict, and its data.
fn export(checker: &mut Checker, tensor: &TensorRef, arguments: &[TensorRef], node: &Node) -> (Operation, Vec<u8>) {
    let mistakes = checker.mistakes(node, |checker| _ = check(checker, tensor, arguments, node));
    let saved = || arguments.iter().zip(&node.inputs).enumerate().filter(|(place, _)| !is_written(tensor, *place));
    let fits = saved().map(|(_, (input, _))| input.size()).sum::<usize>() <= MAX_EXPORTED_BYTES;
    let mut data = Vec::new();
    if let Some(mistakes) = mistakes.as_ref().filter(|_| fits) {
        saved().for_each(|(_, (input, array))| data.extend_from_slice(&(array.read)(0, input.size())));
        data.extend(mistakes.expected.iter().flat_map(|expected| expected.to_bytes()));
    }
    let (ggml_op, ggml_op_number) = tensor.ggml_op();
    let operation = Operation {
        ggml_op: ggml_op.into(),
        ggml_op_number,
        parameters: node.parameters,
        inputs: arguments.iter().enumerate().map(|(place, input)| layout(input, !is_written(tensor, place))).collect(),
        output: layout(tensor, false),
        overwrites: arguments.iter().position(|input| input.is_memory_of(tensor)),
        errors: mistakes.map(|mistakes| mistakes.map),
        ..Operation::default()
    };
    (operation, data)
}

impl Auditor {
    pub fn new(weights: WeightFile) -> Auditor {
        let (audit, checker) = Default::default();
        Auditor { audit, weights, checker, exports: false, copies: Vec::new(), nodes: 0 }
    }

    /// A run's samples don't depend on the runs before it.
    pub fn begin_run(&mut self, exports: bool) {
        (self.audit, self.exports, self.nodes) = (Audit::default(), exports, 0);
    }

    fn audit(&mut self, tensor: &TensorRef) -> Option<()> {
        let arguments = tensor.arguments();
        let inputs = arguments.iter().zip(&self.copies).map(|(it, copy)| input(it, copy.as_deref(), &self.weights));
        // A cache is too large to fetch, and anything else is quicker in one piece.
        let whole = tensor.viewed().is_none().then(|| tensor.bytes(0, usize::MAX));
        let output = whole.as_ref().map_or_else(|| array_in_place(tensor), |bytes| array_of_copy(tensor, bytes))?;
        let node = arrays::node(tensor, inputs.collect::<Option<_>>()?, output, self.nodes);
        let deviation = check(&mut self.checker, tensor, &arguments, &node)?;
        let describe = || arrays::checked(tensor.operation, tensor, deviation);
        if self.exports && self.audit.first_wrong.is_none() && deviation.excess() > 1.0 {
            let (operation, data) = export(&mut self.checker, tensor, &arguments, &node);
            self.audit.export = Some((Operation { node: describe(), ..operation }, data.into()));
        }
        self.audit.add(tensor.operation, arrays::kernel_type(tensor, &arguments), deviation.excess(), describe);
        Some(())
    }
}

impl Observer for Auditor {
    fn before(&mut self, node: &TensorRef) -> bool {
        if node.computes() {
            let copy = |(place, tensor): (usize, &TensorRef)| {
                let is_safe = is_written(node, place) || tensor.weight_behind().is_some() || tensor.outlasts(node);
                (!is_safe).then(|| tensor.bytes(0, usize::MAX).into_owned())
            };
            self.copies = node.arguments().iter().enumerate().map(copy).collect();
        }
        // What computes nothing must not share a turn with the next node, or the backend could fuse across it.
        true
    }

    fn after(&mut self, node: &TensorRef) {
        if node.computes() {
            self.nodes += 1;
            // A wrong node can hand on an index that is out of range. That must not pass for a crash of llama.cpp's.
            if !matches!(catch_unwind(AssertUnwindSafe(|| self.audit(node))), Ok(Some(()))) {
                *self.audit.unchecked.entry(node.operation.into()).or_default() += 1;
            }
            outbox::operation_ended();
        }
    }
}
