//! A context whose graphs are shown to an observer, node by node.

use super::binding::Adapter;
use super::feed::{Entry, Llama};
use super::tensor::TensorRef;

pub trait Observer {
    /// Whether it wants to see this decode call.
    fn begin_call(&mut self, _entries: &[Entry]) -> bool {
        true
    }

    /// The node's inputs are ready, and an operation that works in place has yet to overwrite them. With `false`, the
    /// node is computed together with the next ones, which the backend may fuse, and isn't shown again.
    fn before(&mut self, _node: &TensorRef) -> bool {
        true
    }

    fn after(&mut self, node: &TensorRef);

    fn cleared(&mut self) {}

    /// Earlier calls have been taken back or moved.
    fn rewritten(&mut self) {}
}

pub struct Observed<'a> {
    pub adapter: &'a mut Adapter,
    pub observer: &'a mut dyn Observer,
}

impl Llama for Observed<'_> {
    fn clear(&mut self) {
        self.observer.cleared();
        self.adapter.clear();
    }

    fn decode(&mut self, entries: &[Entry]) -> Result<(), String> {
        if !self.observer.begin_call(entries) {
            return self.adapter.decode(entries);
        }
        let mut show = |node: &TensorRef, is_computed| {
            if is_computed {
                self.observer.after(node);
            }
            is_computed || self.observer.before(node)
        };
        self.adapter.decode_observed(entries, &mut show)
    }

    fn logits(&mut self, entry: usize) -> Result<&[f32], String> {
        self.adapter.logits(entry)
    }

    fn remove(&mut self, sequence: i32, from: i32) -> bool {
        self.observer.rewritten();
        self.adapter.remove(sequence, from)
    }

    fn copy(&mut self, from: i32, to: i32) {
        self.adapter.copy(from, to);
    }

    fn save(&mut self, sequence: i32) -> Result<(), String> {
        self.adapter.save(sequence)
    }

    fn restore(&mut self, sequence: i32) -> Result<(), String> {
        self.adapter.restore(sequence)
    }

    fn can_shift(&mut self) -> bool {
        self.adapter.can_shift()
    }

    fn shift(&mut self, sequence: i32, by: i32) {
        self.observer.rewritten();
        self.adapter.shift(sequence, by);
    }
}
