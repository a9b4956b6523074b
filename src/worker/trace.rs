//! Records, inside a worker, a small summary of every tensor that a run computes.
//!
//! A summary is a sum over all ubatches, so it doesn't depend on how the tokens were batched, and its size doesn't
//! depend on the text. docs/explaining.md describes the method.

use std::collections::HashMap;

use serde::Serialize;

use super::binding::{OUTPUT, TensorRef};
use super::feed::Entry;
use super::observed::Observer;
use crate::result::{Graph, Node, NodeId, Sketch, is_view};

/// A device's tensors are fetched in pieces of about this size.
const WINDOW_BYTES: usize = 4 << 20;

/// The same on every machine, so that the graphs of two can be paired.
fn fingerprint(value: &impl Serialize) -> NodeId {
    xxhash_rust::xxh3::xxh3_64(&postcard::to_stdvec(value).unwrap_or_default())
}

#[derive(Clone, Copy)]
struct Source {
    id: NodeId,
    is_computed: bool,
}

/// What is known of the pass under way. Tensors are known by their addresses, which the next pass uses again.
#[derive(Default)]
struct Pass {
    by_address: HashMap<usize, Source>,
    /// The scheduler hands another backend a copy, which has only the name and shape to go by.
    by_name: HashMap<(String, [i64; 4]), Source>,
    /// The last node that wrote to each cache.
    writers: HashMap<usize, Source>,
    twins: HashMap<u64, u32>,
}

impl Pass {
    fn source(&self, tensor: &TensorRef) -> Source {
        let copied = || self.by_name.get(&(tensor.original_name()?.to_owned(), tensor.shape));
        let known = self.by_address.get(&tensor.address()).or_else(|| self.writers.get(&tensor.address()));
        let leaf = || Source { id: fingerprint(&tensor.weight_name()), is_computed: false };
        known.or_else(copied).copied().unwrap_or_else(leaf)
    }
}

#[derive(Default)]
struct Recorder {
    graph: Graph,
    pass: Pass,
}

impl Recorder {
    fn record(&mut self, tensor: &TensorRef) {
        let arguments = tensor.arguments();
        let sources: Vec<Source> = arguments.iter().map(|argument| self.pass.source(argument)).collect();
        let weight = arguments.iter().find_map(TensorRef::weight_name);
        let operation = tensor.operation;
        let is_landmark = weight.is_some() && matches!(operation, "MUL_MAT" | "MUL_MAT_ID" | "MUL");
        let cache = tensor.viewed().filter(|viewed| viewed.is_leaf() && viewed.original_name().is_none());
        let id = if is_landmark {
            fingerprint(&(operation, weight))
        } else {
            // Two graphs may take the parts of one tensor in different orders.
            let part = arguments.first().filter(|_| operation == "VIEW" && cache.is_none());
            let ids: Vec<NodeId> = sources.iter().map(|source| source.id).collect();
            let lineage = fingerprint(&(operation, ids, part.map(|whole| corner(tensor, whole))));
            let twins = self.pass.twins.entry(lineage).or_default();
            *twins += 1;
            fingerprint(&(lineage, *twins))
        };
        // A state that earlier ubatches left is not recorded: it would take the blame for the operation that made it.
        let is_embedding = weight.is_some() && operation == "GET_ROWS";
        let is_computed = is_embedding || sources.iter().any(|source| source.is_computed);
        let source = Source { id, is_computed: is_computed && !tensor.is_skipped() };
        let order = self.pass.by_address.len();
        self.pass.by_address.insert(tensor.address(), source);
        self.pass.by_name.insert((tensor.name.into(), tensor.shape), source);
        if !source.is_computed {
            return;
        }

        if let Some(cache) = cache.as_ref().filter(|_| !is_view(operation)) {
            self.pass.writers.insert(cache.address(), source);
        }
        let inputs = sources.iter().enumerate().filter(|(_, source)| source.is_computed);
        let inputs: Vec<(usize, NodeId)> = inputs.map(|(place, source)| (place, source.id)).collect();
        if !self.graph.nodes.contains_key(&id) {
            let inherited = inputs.iter().filter_map(|(_, id)| self.graph.nodes.get(id)?.layer).max();
            let node = Node {
                name: tensor.name.into(),
                layer: layer(tensor.name, weight, inherited),
                operation: tensor.operation.into(),
                element_type: tensor.element_type.into(),
                shape: tensor.shape,
                backend: tensor.backend().into(),
                is_landmark,
                order,
                arguments: arguments.iter().map(TensorRef::as_argument).collect(),
                ..Node::default()
            };
            self.graph.nodes.insert(id, node);
        }
        let node = self.graph.nodes.entry(id).or_default();
        node.inputs.extend(inputs);
        if node.shape.contains(&0) {
            node.shape = tensor.shape;
        }
        if cache.is_none() {
            measure(tensor, &mut node.sketch);
        }
        if tensor.name == OUTPUT {
            self.graph.outputs.insert(id);
            self.pass = Pass::default();
        }
    }
}

/// The indices at which a view starts. Unlike its offset, they don't depend on the number of tokens.
fn corner(view: &TensorRef, whole: &TensorRef) -> [usize; 4] {
    let mut axes: Vec<usize> = (0..4).filter(|axis| whole.shape[*axis] > 1 && whole.strides[*axis] > 0).collect();
    axes.sort_by_key(|axis| whole.strides[*axis]);
    let (mut corner, mut rest) = ([0; 4], view.offset().saturating_sub(whole.offset()));
    for axis in axes.into_iter().rev() {
        (corner[axis], rest) = (rest / whole.strides[axis], rest % whole.strides[axis]);
    }
    corner
}

fn layer(name: &str, weight: Option<&str>, inherited: Option<u32>) -> Option<u32> {
    let of_weight = || weight?.strip_prefix("blk.")?.split('.').next()?.parse().ok();
    let of_name = || name.split(' ').next()?.rsplit_once('-')?.1.parse().ok();
    let is_outside = name.starts_with("result_") || weight.is_some_and(|weight| weight.starts_with("output"));
    of_weight().or_else(of_name).or(inherited.filter(|_| !is_outside))
}

/// Adds the tensor's rows, in the order in which they lie in memory. Transposed and quantized tensors are left out.
fn measure(tensor: &TensorRef, sketch: &mut Sketch) {
    let (width, decode): (usize, fn(&[u8]) -> f32) = match tensor.element_type {
        "f32" => (4, |bytes| f32::from_ne_bytes([bytes[0], bytes[1], bytes[2], bytes[3]])),
        "i32" => (4, |bytes| i32::from_ne_bytes([bytes[0], bytes[1], bytes[2], bytes[3]]) as f32),
        "f16" => (2, |bytes| half::f16::from_ne_bytes([bytes[0], bytes[1]]).to_f32()),
        "bf16" => (2, |bytes| half::bf16::from_ne_bytes([bytes[0], bytes[1]]).to_f32()),
        _ => return,
    };
    if tensor.shape.iter().any(|length| *length <= 0) || (tensor.strides[0] != width && tensor.shape[0] > 1) {
        return;
    }
    let mut outer = [1, 2, 3].map(|axis| (tensor.strides[axis], tensor.shape[axis] as usize));
    outer.sort_unstable();
    let row_bytes = tensor.shape[0] as usize * width;
    let (mut held, mut window) = (0..0, Default::default());
    for row in 0..outer.iter().map(|(_, length)| length).product() {
        let step = |(offset, rest), (stride, length): &(usize, usize)| (offset + rest % length * stride, rest / length);
        let (start, _): (usize, usize) = outer.iter().fold((0, row), step);
        if start < held.start || start + row_bytes > held.end {
            window = tensor.bytes(start, WINDOW_BYTES.max(row_bytes));
            held = start..start + window.len();
        }
        let Some(bytes) = window.get(start - held.start..start - held.start + row_bytes) else { return };
        sketch.add_row(bytes.chunks_exact(width).map(decode));
    }
}

pub struct Tracer {
    /// Calls that start before this position are left out.
    from: i32,
    /// Holds the calls since the memory was last cleared, which the route may yet take back.
    recorder: Recorder,
    kept: Graph,
}

impl Tracer {
    pub fn new(from: u32) -> Tracer {
        Tracer { from: from as i32, recorder: Recorder::default(), kept: Graph::default() }
    }

    pub fn finish(mut self) -> Graph {
        self.kept.absorb(self.recorder.graph);
        self.kept
    }
}

impl Observer for Tracer {
    fn begin_call(&mut self, entries: &[Entry]) -> bool {
        self.recorder.pass = Pass::default();
        entries.first().is_none_or(|entry| entry.position >= self.from)
    }

    fn after(&mut self, node: &TensorRef) {
        self.recorder.record(node);
    }

    fn cleared(&mut self) {
        self.kept.absorb(std::mem::take(&mut self.recorder.graph));
    }

    fn rewritten(&mut self) {
        self.recorder.graph = Graph::default();
    }
}
