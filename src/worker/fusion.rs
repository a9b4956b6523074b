//! Holds what a backend gives when it is free to fuse against what it gives one node at a time.
//!
//! The second run stops only at tensors that are about to be rounded or chosen from. Each is compared with the first
//! run's and then replaced by it, so a last bit never grows into the noise of quantized weights.

use std::collections::HashMap;

use super::arrays::{self, array_of_copy};
use super::binding::{OUTPUT, TensorRef};
use super::feed::Entry;
use super::observed::Observer;
use crate::audit::{Checker, Reference};
use crate::case::fingerprint;
use crate::result::{Audit, is_view};

/// Past this, the rest of a run goes unchecked.
const MAX_KEPT_BYTES: usize = 512 << 20;

/// Nodes are known by their turn, which is the same in both runs.
type Turn = u64;

struct Kept {
    kind: u64,
    bytes: Vec<u8>,
}

fn kind(node: &TensorRef) -> u64 {
    fingerprint(&(node.operation, node.shape))
}

fn rounds_or_chooses(node: &TensorRef) -> bool {
    match node.operation {
        "MUL_MAT" | "MUL_MAT_ID" | "FLASH_ATTN_EXT" | "LIGHTNING_INDEXER" | "SET_ROWS" | "ARGSORT" | "TOP_K" => true,
        _ => node.element_type != "f32",
    }
}

/// The first run.
#[derive(Default)]
pub struct Unfused {
    turn: Turn,
    /// The outputs of the pass under way, by their tensors' addresses.
    outputs: HashMap<usize, (Turn, Kept)>,
    /// Another backend gets a copy, which has only the name to go by.
    addresses: HashMap<String, usize>,
    kept: HashMap<Turn, Kept>,
    bytes: usize,
    /// The turn at which there was no more room.
    end: Option<Turn>,
}

impl Unfused {
    fn keep(&mut self, tensor: &TensorRef) {
        if is_view(tensor.operation) {
            return tensor.arguments().iter().take(1).for_each(|whole| self.keep(whole));
        }
        let original = tensor.original_name().and_then(|name| self.addresses.get(name));
        self.kept.extend(self.outputs.remove(original.unwrap_or(&tensor.address())));
    }

    fn end_pass(&mut self) {
        self.bytes -= self.outputs.drain().map(|(_, (_, unused))| unused.bytes.len()).sum::<usize>();
        self.addresses.clear();
    }

    pub fn into_fused(self) -> Fused {
        let (audit, checker) = Default::default();
        Fused { audit, checker, turn: 0, kept: self.kept, end: self.end.unwrap_or(Turn::MAX), stretch: 0 }
    }
}

impl Observer for Unfused {
    fn begin_call(&mut self, _: &[Entry]) -> bool {
        self.end_pass();
        true
    }

    fn before(&mut self, node: &TensorRef) -> bool {
        self.turn += 1;
        if node.computes() && rounds_or_chooses(node) {
            node.arguments().iter().for_each(|input| self.keep(input));
        }
        true
    }

    fn after(&mut self, node: &TensorRef) {
        if self.bytes + node.size() > MAX_KEPT_BYTES {
            self.end.get_or_insert(self.turn);
        }
        match node.viewed() {
            Some(whole) if is_view(node.operation) => drop(self.addresses.insert(node.name.into(), whole.address())),
            None if node.computes() && node.element_type == "f32" && self.end.is_none() => {
                let kept = Kept { kind: kind(node), bytes: node.bytes(0, usize::MAX).into_owned() };
                self.bytes += kept.bytes.len();
                self.outputs.insert(node.address(), (self.turn, kept));
                self.addresses.insert(node.name.into(), node.address());
            }
            _ => {}
        }
        if node.name == OUTPUT {
            self.keep(node);
            self.end_pass();
        }
    }
}

/// The second run.
pub struct Fused {
    pub audit: Audit,
    checker: Checker,
    turn: Turn,
    kept: HashMap<Turn, Kept>,
    end: Turn,
    /// Nodes that compute, since the last stop.
    stretch: u32,
}

impl Observer for Fused {
    fn before(&mut self, node: &TensorRef) -> bool {
        self.turn += 1;
        self.stretch += u32::from(node.computes());
        let kept = self.kept.get(&self.turn);
        if kept.is_some_and(|kept| kept.kind != kind(node)) {
            self.end = self.end.min(self.turn);
        }
        kept.is_some() && self.turn < self.end
    }

    fn after(&mut self, tensor: &TensorRef) {
        let Some(Kept { bytes, .. }) = self.kept.remove(&self.turn) else { return };
        let own = tensor.bytes(0, usize::MAX).into_owned();
        let pair = array_of_copy(tensor, &own).zip(array_of_copy(tensor, &bytes));
        if let Some((output, unfused)) = pair.filter(|_| std::mem::take(&mut self.stretch) > 1) {
            let node = arrays::node(tensor, Vec::new(), output, self.turn);
            let deviation = self.checker.compare(&node, &unfused, Reference::Unfused);
            let (op, kernel) =
                (format!("fused {}", tensor.operation), arrays::kernel_type(tensor, &tensor.arguments()));
            self.audit.add(&op, kernel, deviation.excess(), || arrays::checked(&op, tensor, deviation));
        }
        tensor.overwrite(&bytes);
    }
}
