//! Models as deep as real ones. llama.cpp tells a model's size from its layers, and some code goes by that size.

use std::collections::BTreeSet;

use super::fit::{self, Formulas};
use super::lesson::with_number;
use super::options::{self, is_scale};
use super::probe::{Answer, Probe, unless_failed};
use crate::model::Dimension::*;
use crate::model::{Blueprint, Shape, Tensor};

const FEWEST_LAYERS: u32 = 9;
const MOST_LAYERS: u32 = 96;
/// Every architecture is tried at this depth, which passes any limit that goes by the layers alone.
const LARGE_MODEL_LAYERS: u32 = 80;
/// An architecture that refuses so many depths in a row has a rule about them, and each refusal may cost a worker.
const MOST_REFUSALS: usize = 8;

/// The architecture at each depth whose size has a name of its own.
pub fn deep_blueprints(probe: &mut Probe, blueprint: &Blueprint) -> Answer<Vec<Blueprint>> {
    let shallow = probe.tensors(blueprint, &blueprint.shape, Vec::new())?;
    let kept = roles(blueprint.tensors.keys());
    let ignored = &roles(shallow.keys()) - &kept;
    let mut deep = Vec::new();
    for layers in named_depths(probe, blueprint)? {
        for shape in [narrow(&blueprint.shape), blueprint.shape.clone()] {
            let shape = with_layers(&shape, layers);
            if let Some(wanted) = unless_failed(probe.tensors(blueprint, &shape, Vec::new()))? {
                let mut tensors = fit::constant(&wanted);
                tensors.retain(|name, _| {
                    let role = Tensor::role_of(name);
                    kept.contains(role) || !(ignored.contains(role) || is_scale(name))
                });
                deep.push(at_one_shape(blueprint, &shape, tensors));
                break;
            }
        }
    }
    Ok(deep)
}

fn roles<'a>(names: impl Iterator<Item = &'a String>) -> BTreeSet<&'a str> {
    names.map(|name| Tensor::role_of(name)).collect()
}

fn with_layers(shape: &Shape, layers: u32) -> Shape {
    shape.clone().into_iter().chain([(Layers, layers)]).collect()
}

fn named_depths(probe: &mut Probe, blueprint: &Blueprint) -> Answer<BTreeSet<u32>> {
    let (mut depths, mut refusals) = (BTreeSet::from([LARGE_MODEL_LAYERS]), 0);
    let mut names = BTreeSet::from_iter(unless_failed(probe.size_name(blueprint, &blueprint.shape))?);
    for layers in FEWEST_LAYERS..=MOST_LAYERS {
        let name = unless_failed(probe.size_name(blueprint, &with_layers(&blueprint.shape, layers)))?;
        refusals = if name.is_some() { 0 } else { refusals + 1 };
        depths.extend(name.filter(|name| names.insert(name.clone())).map(|_| layers));
        if refusals >= MOST_REFUSALS {
            break;
        }
    }
    Ok(depths)
}

/// So many layers are affordable only if they are small. The heads are odd, which fewer sizes divide by chance.
fn narrow(shape: &Shape) -> Shape {
    let heads =
        if shape.contains_key(&HeadsPerKvHead) { [(KvHeads, 1), (HeadsPerKvHead, 3)] } else { [(KvHeads, 3); 2] };
    let sizes = heads.into_iter().chain([(Width, 32), (FeedForward, 32)]);
    shape.clone().into_iter().chain(sizes.filter(|(dimension, _)| shape.contains_key(dimension))).collect()
}

/// It keeps the options that join tensors, since deeper models may lay those out otherwise.
fn at_one_shape(blueprint: &Blueprint, shape: &Shape, tensors: Formulas) -> Blueprint {
    let mut settings = blueprint.settings.clone();
    let free = [Layers, Vocabulary];
    for (dimension, value) in shape.iter().filter(|(dimension, _)| !free.contains(dimension)) {
        settings.values_mut().for_each(|setting| *setting = with_number(setting, *dimension, *value));
    }
    let mut options = options::candidates(&tensors, &Formulas::new());
    options.retain(|name, variation| blueprint.options.contains_key(name) && !variation.adds.is_empty());
    let shape = free.map(|dimension| (dimension, shape[&dimension])).into();
    Blueprint { shape, settings, tensors, options, ..blueprint.clone() }
}
