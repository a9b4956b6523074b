//! Pairs the tensors of two graphs that play the same part, working back from the logits.

use std::collections::{BTreeMap, BTreeSet};

use crate::result::{Graph, Node, NodeId, Sketch};

/// On each side, the nodes that play one part. There are several where some ubatches took another graph.
type Members = [BTreeSet<NodeId>; 2];

pub struct Pair {
    pub members: Members,
    /// `None` where the two sides' shapes don't add up to the same rows.
    pub distance: Option<f64>,
    /// Places in [`Pairing::pairs`].
    pub inputs: Vec<usize>,
}

pub struct Pairing<'a> {
    graphs: &'a [Graph; 2],
    /// The logits come first.
    pub pairs: Vec<Pair>,
}

impl<'a> Pairing<'a> {
    pub fn new(graphs: &'a [Graph; 2]) -> Pairing<'a> {
        let mut pairing = Pairing { graphs, pairs: Vec::new() };
        let outputs = graphs.each_ref().map(|graph| graph.outputs.clone());
        let mut queue = vec![outputs.clone()];
        let mut places = BTreeMap::from([(outputs, 0)]);
        while let Some(members) = queue.get(pairing.pairs.len()).cloned() {
            let place = |input: Members| {
                *places.entry(input.clone()).or_insert_with(|| {
                    queue.push(input);
                    queue.len() - 1
                })
            };
            let inputs = pairing.inputs_of(&members).into_iter().map(place).collect();
            pairing.pairs.push(Pair { distance: pairing.distance(&members), members, inputs });
        }
        pairing
    }

    pub fn node(&self, side: usize, id: NodeId) -> Option<&'a Node> {
        self.graphs[side].nodes.get(&id)
    }

    pub fn nodes<'b>(&'b self, members: &'b Members, side: usize) -> impl Iterator<Item = &'a Node> + 'b {
        members[side].iter().filter_map(move |id| self.node(side, *id))
    }

    fn distance(&self, members: &Members) -> Option<f64> {
        let [a, b] = [0, 1].map(|side| {
            let mut sum = Sketch::default();
            self.nodes(members, side).for_each(|node| sum.absorb(&node.sketch));
            sum
        });
        a.distance(&b)
    }

    /// Whether both sides have this very node, and it can be compared.
    pub fn is_common(&self, id: NodeId) -> bool {
        self.node(0, id).zip(self.node(1, id)).is_some_and(|(a, b)| a.sketch.distance(&b.sketch).is_some())
    }

    fn is_one_operation(&self, members: &Members) -> bool {
        let nodes = [0, 1].into_iter().flat_map(|side| self.nodes(members, side));
        nodes.map(|node| &node.operation).collect::<BTreeSet<_>>().len() == 1
    }

    /// The arguments of one operation pair up in order. Where the sides take different paths, pairing goes on from the
    /// nearest nodes that both have.
    fn inputs_of(&self, members: &Members) -> BTreeSet<Members> {
        let mut arguments: BTreeMap<usize, Members> = BTreeMap::new();
        for side in [0, 1] {
            for (place, id) in self.nodes(members, side).flat_map(|node| &node.inputs) {
                arguments.entry(*place).or_default()[side].insert(*id);
            }
        }
        let mut inputs = BTreeSet::new();
        for argument in arguments.into_values() {
            let is_paired = self.is_one_operation(members) && argument.iter().all(|ids| !ids.is_empty());
            if is_paired && !argument.iter().flatten().any(|id| self.is_common(*id)) {
                inputs.insert(argument);
            } else {
                let common = [0, 1].into_iter().flat_map(|side| self.nearest_common(side, &argument[side]));
                inputs.extend(common.map(|id| [BTreeSet::from([id]), BTreeSet::from([id])]));
            }
        }
        inputs
    }

    fn nearest_common(&self, side: usize, start: &BTreeSet<NodeId>) -> Vec<NodeId> {
        let mut common = Vec::new();
        let mut seen = start.clone();
        let mut stack: Vec<NodeId> = start.iter().copied().collect();
        while let Some(id) = stack.pop() {
            if self.is_common(id) {
                common.push(id);
            } else if let Some(node) = self.node(side, id) {
                stack.extend(node.inputs.iter().map(|(_, id)| *id).filter(|id| seen.insert(*id)));
            }
        }
        common
    }

    /// The nearest pairs before this one that can be compared.
    pub fn ancestors(&self, place: usize) -> Vec<usize> {
        let mut seen = BTreeSet::from([place]);
        let (mut stack, mut compared) = (vec![place], Vec::new());
        while let Some(next) = stack.pop() {
            for &input in self.pairs[next].inputs.iter().filter(|input| seen.insert(**input)) {
                if self.pairs[input].distance.is_some() {
                    compared.push(input);
                } else {
                    stack.push(input);
                }
            }
        }
        compared
    }
}
