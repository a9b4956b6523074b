//! A context whose graphs are shown to an observer, node by node.

use super::binding::{Context, TensorRef};
use super::feed::{Entry, Halt, Llama};
use crate::case::ContextCall;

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
    pub context: &'a mut Context,
    pub observer: &'a mut dyn Observer,
}

impl Llama for Observed<'_> {
    fn decode(&mut self, entries: &[Entry]) -> i32 {
        if !self.observer.begin_call(entries) {
            return self.context.decode(entries);
        }
        let mut show = |node: &TensorRef, is_computed| {
            if is_computed {
                self.observer.after(node);
            }
            is_computed || self.observer.before(node)
        };
        self.context.decode_observed(entries, &mut show)
    }

    fn attempt(&mut self, entries: &[Entry], abort_after: Option<u32>) -> i32 {
        self.context.attempt(entries, abort_after)
    }

    fn logits(&mut self, entry: usize) -> Result<&[f32], Halt> {
        self.context.logits(entry)
    }

    fn call(&mut self, call: &ContextCall) -> Result<bool, Halt> {
        match call {
            ContextCall::Clear | ContextCall::Forget => self.observer.cleared(),
            ContextCall::Remove { .. } | ContextCall::Drop { .. } | ContextCall::Shift { .. } => {
                self.observer.rewritten()
            }
            _ => {}
        }
        self.context.call(call)
    }

    fn needs_adjacent_cells(&self) -> bool {
        self.context.needs_adjacent_cells()
    }

    fn can_shift(&mut self) -> bool {
        self.context.can_shift()
    }

    fn overfilling_length(&mut self) -> u32 {
        self.context.overfilling_length()
    }
}
