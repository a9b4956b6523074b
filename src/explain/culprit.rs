//! From two traced graphs to the tensor at which their difference starts.

use std::collections::BTreeSet;

use super::pairing::Pairing;
use crate::result::{Graph, Node, NodeId, Precision, Tensor, Trace};

/// A culprit differs at least this many times as much as its inputs and the noise together.
const MIN_GAIN: f64 = 2.0;
/// Of the tensors whose gain is within this factor of the best, the earliest is named.
const NEAR_BEST: f64 = 2.0;
/// The floor of the noise is its high end. Where no tensor stands out above it, it is lowered by these factors.
const NOISE_DIVISORS: [f64; 4] = [1.0, 4.0, 16.0, 64.0];
/// The graph accounts for a fault if its logits differ by at least this share of what the KL suggests.
const MIN_SHARE_IN_GRAPH: f64 = 0.02;

#[derive(Clone, Copy)]
pub enum Measure {
    /// Any bit counts.
    Bits,
    /// Relative differences count. The other two are those of the noise and of the fault, in the logits.
    Size { noise: f64, fault: f64 },
}

impl Measure {
    pub fn beyond(precision: Precision, mean_kl: f64) -> Measure {
        // Logits with a deviation of 2 and a relative error of e have a KL near 2e².
        let relative = |kl: f64| (kl / 2.0).sqrt().min(1.0);
        Measure::Size { noise: relative(precision.floor()), fault: relative(mean_kl) }
    }

    fn size(self, distance: f64) -> f64 {
        match self {
            Measure::Bits => f64::from(u8::from(distance > 0.0)),
            Measure::Size { .. } => distance,
        }
    }

    fn noise(self) -> f64 {
        match self {
            Measure::Bits => 0.1,
            Measure::Size { noise, .. } => noise,
        }
    }

    fn is_accounted_for(self, by: f64) -> bool {
        match self {
            Measure::Bits => by > 0.0,
            Measure::Size { fault, .. } => by > fault * MIN_SHARE_IN_GRAPH,
        }
    }
}

pub fn find(graphs: &[Graph; 2], measure: Measure) -> Trace {
    let pairing = Pairing::new(graphs);
    let found = match pairing.pairs[0].distance {
        None => Err("The two sides' tensors can't be paired."),
        Some(distance) if !measure.is_accounted_for(distance) => {
            Err("The graphs' own logits don't differ like this, so the fault arises after them.")
        }
        Some(_) => origin(&pairing, measure)
            .and_then(|place| describe(&pairing, place))
            .ok_or("No tensor differs much more than its inputs."),
    };
    let (culprit, remark) =
        found.map_or_else(|why| (None, Some(why.into())), |(tensor, remark)| (Some(tensor), remark));
    let mut trace = Trace { vanished: false, culprit, by_layer: Vec::new(), remark };
    let landmarks = pairing.pairs.iter().filter_map(|pair| {
        let node = pairing.nodes(&pair.members, 0).find(|node| node.is_landmark)?;
        Some((node.layer?, pair.distance?))
    });
    let named = trace.culprit.iter().filter_map(|culprit| Some((culprit.layer?, culprit.relative_difference)));
    for (layer, distance) in landmarks.chain(named) {
        let layer = layer as usize;
        trace.by_layer.resize(trace.by_layer.len().max(layer + 1), 0.0);
        trace.by_layer[layer] = trace.by_layer[layer].max(distance);
    }
    trace
}

/// How much of each pair's difference can have reached the logits: the least difference on the path there, by the
/// best path. A tensor that differs harmlessly, such as attention scores before their mask, carries next to nothing.
fn carried(pairing: &Pairing, measure: Measure) -> Vec<f64> {
    let own = |place: usize| pairing.pairs[place].distance.map_or(f64::INFINITY, |distance| measure.size(distance));
    let mut carried = vec![0.0; pairing.pairs.len()];
    let mut open = vec![0];
    carried[0] = pairing.pairs[0].distance.map_or(0.0, |distance| measure.size(distance));
    while let Some(widest) = (0..open.len()).max_by(|x, y| carried[open[*x]].total_cmp(&carried[open[*y]])) {
        let place = open.swap_remove(widest);
        for &input in &pairing.pairs[place].inputs {
            let through = carried[place].min(own(input));
            if through > carried[input] {
                carried[input] = through;
                open.push(input);
            }
        }
    }
    carried
}

fn origin(pairing: &Pairing, measure: Measure) -> Option<usize> {
    let carried = carried(pairing, measure);
    let of_inputs = |place| pairing.ancestors(place).into_iter().map(|input| carried[input]).fold(0.0, f64::max);
    let compared = (0..carried.len()).filter(|place| pairing.pairs[*place].distance.is_some());
    // A choice of experts turns any difference in its inputs into a large one, and so isn't where that began.
    let only_amplifies = |(place, inputs): &(usize, f64)| {
        *inputs > measure.noise()
            && pairing.nodes(&pairing.pairs[*place].members, 0).any(|node| node.element_type == "i32")
    };
    let compared: Vec<(usize, f64)> =
        compared.map(|place| (place, of_inputs(place))).filter(|pair| !only_amplifies(pair)).collect();
    let earliness = |place: &usize| pairing.nodes(&pairing.pairs[*place].members, 0).map(|node| node.order).min();
    NOISE_DIVISORS.into_iter().find_map(|lowered_by| {
        let gain = |(place, inputs): &(usize, f64)| carried[*place] / (inputs + measure.noise() / lowered_by);
        let enough = MIN_GAIN.max(compared.iter().map(gain).fold(0.0, f64::max) / NEAR_BEST);
        compared.iter().filter(|pair| gain(pair) >= enough).map(|(place, _)| *place).min_by_key(earliness)
    })
}

fn only_moves_values(node: &Node) -> bool {
    node.is_view() || matches!(node.operation.as_str(), "CONT" | "CPY" | "SET_ROWS" | "CONCAT")
}

/// Itself, or the tensor that it is a view of.
fn was_compared(pairing: &Pairing, side: usize, id: NodeId) -> bool {
    let viewed = |id: &NodeId| Some(pairing.node(side, *id).filter(|node| node.is_view())?.inputs.first()?.1);
    std::iter::successors(Some(id), viewed).any(|id| pairing.is_common(id))
}

/// The node that made this one's values. A copy made them itself where its input is known to be right.
fn maker<'a>(pairing: &Pairing<'a>, side: usize, mut node: &'a Node) -> &'a Node {
    while let Some((_, id)) = node.inputs.first()
        && (node.is_view() || (only_moves_values(node) && !was_compared(pairing, side, *id)))
        && let Some(input) = pairing.node(side, *id).filter(|input| input.order < node.order)
    {
        node = input;
    }
    node
}

/// The tensor, and a remark where no single operation can be blamed for it.
fn describe(pairing: &Pairing, place: usize) -> Option<(Tensor, Option<String>)> {
    let pair = &pairing.pairs[place];
    let compared = pairing.ancestors(place);
    let paths = [0, 1].map(|side| {
        let agreed = compared.iter().flat_map(|input| &pairing.pairs[*input].members[side]).copied().collect();
        let makers = pairing.nodes(&pair.members, side).map(|node| maker(pairing, side, node));
        makers.map(|node| path(pairing, side, node, &agreed)).collect::<Vec<_>>()
    });
    // One fused operation says more than the many that stand for it, and a device more than the CPU.
    let single = paths.iter().rev().flatten().filter(|path| path.len() == 1).map(|path| path[0]);
    let single = single.min_by_key(|node| node.backend == "CPU");
    let results = [1, 0].into_iter().flat_map(|side| pairing.nodes(&pair.members, side));
    let node = single.or(results.min_by_key(|node| node.backend == "CPU"))?;
    let tensor = Tensor {
        name: node.name.clone(),
        layer: node.layer,
        operation: single.map_or(Tensor::SEVERAL, |node| &node.operation).into(),
        element_type: node.element_type.clone(),
        shape: node.shape,
        backend: node.backend.clone(),
        relative_difference: pair.distance?,
        arguments: single.map(|node| node.arguments.clone()).unwrap_or_default(),
    };
    let remark = single.is_none().then(|| {
        let [a, b] = paths.map(|paths| {
            let operations: BTreeSet<&str> = paths.iter().flatten().map(|node| node.operation.as_str()).collect();
            Vec::from_iter(operations).join(", ")
        });
        format!("The sides reach this tensor by steps that can't be compared. Side A's use {a}; side B's use {b}.")
    });
    Some((tensor, remark))
}

/// A node, and the operations between it and the nearest tensors that were compared.
fn path<'a>(pairing: &Pairing<'a>, side: usize, end: &'a Node, agreed: &BTreeSet<NodeId>) -> Vec<&'a Node> {
    let mut seen = BTreeSet::new();
    let (mut stack, mut path) = (vec![end], vec![end]);
    while let Some(node) = stack.pop() {
        let ids = node.inputs.iter().map(|(_, id)| *id);
        for id in ids.filter(|id| !agreed.contains(id) && !pairing.is_common(*id) && seen.insert(*id)) {
            path.extend(pairing.node(side, id).filter(|input| !only_moves_values(input)));
            stack.extend(pairing.node(side, id));
        }
    }
    path
}
