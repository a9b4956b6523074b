//! Learns one architecture: its keys, a structure that runs, which sizes are free, its tensors, its gains and its options.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use super::draft::Draft;
use super::fit::{self, Formulas};
use super::keys::LOOSENINGS;
use super::options::{self, is_scale};
use super::probe::{Answer, Liveliness, Miss, Probe, recipe_of, unless_failed};
use crate::model::Dimension::{self, *};
use crate::model::{Blueprint, Recipe, Shape, Tensor, dimensions_in};
use crate::result::Graph;

/// Each dimension's default, and a value at which no two sizes agree by chance.
const SIZES: [(Dimension, u32, u32); 20] = [
    (Layers, 4, 4),
    (Width, 64, 160),
    (FeedForward, 64, 96),
    (Experts, 4, 5),
    (ExpertsUsed, 2, 3),
    (KvHeads, 2, 2),
    (HeadsPerKvHead, 2, 3),
    (HeadSize, 32, 32),
    (Window, 16, 7),
    (LatentRank, 32, 64),
    (RopeSize, 32, 32),
    (SsmGroups, 1, 2),
    (SsmHeadsPerGroup, 2, 2),
    (SsmHeadSize, 64, 64),
    (SsmState, 16, 16),
    (ConvKernel, 4, 3),
    (WkvHeadSize, 64, 64),
    (LowRank, 32, 32),
    (SparseCells, 64, 4),
    (Vocabulary, 320, 301),
];
/// Most patterns of layers repeat within the first number.
const LAYER_COUNTS: [u32; 2] = [4, 6];
const MOST_STRUCTURES: usize = 48;
/// A model of one layer would lack one of the kinds of layer that many architectures need.
const FEWEST_LAYERS: u32 = 2;
/// These matter although no tensor follows them.
const SHAPELESS: [Dimension; 4] = [Layers, ExpertsUsed, Window, SparseCells];
const LOGIT_DEVIATION: f64 = 2.0;
/// Earlier tokens should move the logits by the first share, and a model is dead below the second.
const GOOD_MEMORY: f64 = 0.25;
const LEAST_MEMORY: f64 = 0.002;
const TUNINGS: usize = 5;

fn shape(layers: u32, is_odd: bool) -> Shape {
    let sizes = SIZES.map(|(dimension, default, odd)| (dimension, if is_odd { odd } else { default }));
    sizes.into_iter().chain([(Layers, layers)]).collect()
}

pub struct Lesson<'a> {
    probe: &'a mut Probe,
    pub draft: Draft,
    /// The roles of the scales that the loader insists on.
    needed_scales: BTreeSet<String>,
    /// Whether a draft must run with flash attention too.
    tries_flash: bool,
}

impl Lesson<'_> {
    pub fn new(probe: &mut Probe, draft: Draft) -> Lesson<'_> {
        Lesson { probe, draft, needed_scales: BTreeSet::new(), tries_flash: false }
    }

    pub fn learn(&mut self) -> Answer<Blueprint> {
        let layers = self.find_structure()?;
        self.suit_flash_attention(layers)?;
        for (condition, entries) in LOOSENINGS {
            let mut looser = self.draft.clone();
            looser.loosened.extend(*entries);
            if self.draft.is(*condition) && unless_failed(self.try_draft(&mut looser, &shape(layers, true)))?.is_some()
            {
                self.draft = looser;
            }
        }
        let (mut blueprint, scales) = self.fit(layers)?;
        blueprint.matrices = matrices(&self.probe.graph(recipe_of(&blueprint))?);
        self.lower_layers(&mut blueprint)?;
        self.tune(&mut blueprint)?;
        self.find_options(&mut blueprint, &scales)?;
        Ok(blueprint)
    }

    /// Makes the draft one that runs, and gives its number of layers. Where none does, the likeliest says why.
    fn find_structure(&mut self) -> Answer<u32> {
        unless_failed(self.probe.tensors_of_draft(&mut self.draft, &shape(LAYER_COUNTS[0], false)))?;
        let mut waiting =
            VecDeque::from_iter(self.draft.structures().into_iter().map(|draft| (draft, LAYER_COUNTS[0])));
        let mut patterns = self.draft.patterns();
        let mut misses: Vec<(String, Draft)> = Vec::new();
        for _ in 0..MOST_STRUCTURES {
            let Some((mut draft, layers)) = waiting.pop_front() else { break };
            match self.try_draft(&mut draft, &shape(layers, false)) {
                Ok(()) => {
                    self.draft = draft;
                    return Ok(layers);
                }
                // A new complaint is progress, so the draft's neighbours are worth a try.
                Err(Miss::Failed(cause)) if misses.iter().all(|(earlier, _)| *earlier != cause) => {
                    // The loader got further, and read a key that tells which layers are recurrent.
                    if draft.patterns() != patterns {
                        patterns = draft.patterns();
                        draft.structures().into_iter().rev().for_each(|other| waiting.push_front((other, layers)));
                    }
                    waiting.extend(draft.alternatives().into_iter().map(|other| (other, layers)));
                    waiting.push_back((draft.clone(), LAYER_COUNTS[1]));
                    misses.push((cause, draft));
                }
                Err(Miss::Failed(_)) => {}
                Err(miss) => return Err(miss),
            }
        }
        let (cause, draft) = misses.into_iter().next().unwrap_or_default();
        self.draft = draft;
        Err(Miss::Failed(cause))
    }

    /// Some demands are checked only with flash attention. If no value meets them, the search is left to show that.
    fn suit_flash_attention(&mut self, layers: u32) -> Answer<()> {
        self.tries_flash = true;
        for mut draft in [self.draft.clone()].into_iter().chain(self.draft.alternatives()) {
            if unless_failed(self.try_draft(&mut draft, &shape(layers, false)))?.is_some() {
                self.draft = draft;
                return Ok(());
            }
        }
        self.tries_flash = false;
        Ok(())
    }

    fn find_options(&mut self, blueprint: &mut Blueprint, scales: &Formulas) -> Answer<()> {
        let plain = self.probe.run(recipe_of(blueprint))?;
        let mut refused = BTreeSet::new();
        'anew: loop {
            let mut trial = Blueprint { options: options::candidates(&blueprint.tensors, scales), ..blueprint.clone() };
            trial.options.extend(self.draft.variations());
            trial.options.extend(self.draft.half_rotated().map(|it| options::partial_rotation(it, &blueprint.tensors)));
            trial.options.retain(|option, _| Blueprint::is_name(option) && !refused.contains(option));
            for (option, variation) in &trial.options {
                match unless_failed(self.run_alive(Recipe { options: [option.clone()].into(), ..recipe_of(&trial) }))? {
                    Some(liveliness) if liveliness != plain => continue,
                    // No real model has a tensor that the graph ignores, and other code, such as a shift, may not.
                    Some(_) if variation.adds.is_empty() && !variation.removes.is_empty() => {
                        blueprint.tensors.retain(|name, _| !variation.removes.contains(Tensor::role_of(name)));
                        continue 'anew;
                    }
                    _ => refused.insert(option.clone()),
                };
            }
            trial.options.retain(|option, _| !refused.contains(option));
            let added = trial.options.values().flat_map(|variation| variation.adds.keys());
            let matrices = added.filter(|it| it.ends_with(".weight") && !trial.tensors.contains_key(*it));
            blueprint.matrices.extend(matrices.map(|it| Tensor::role_of(it).to_owned()));
            blueprint.options = trial.options;
            return Ok(());
        }
    }

    fn try_draft(&mut self, draft: &mut Draft, shape: &Shape) -> Answer<()> {
        let wanted = fit::constant(&self.probe.tensors_of_draft(draft, shape)?);
        if draft.has_experts && !wanted.keys().any(|name| name.contains("_exps")) {
            return Err(Miss::Failed("it has no experts".into()));
        }
        loop {
            let (tensors, scales) = self.without_scales(wanted.clone());
            let recipe = recipe_of(&Blueprint { tensors, ..draft.blueprint(shape) });
            let answer = self.run_alive(recipe.clone()).map(drop);
            let Err(Miss::Failed(complaint)) = &answer else {
                return answer.and_then(|()| if self.tries_flash { self.probe.run_with_flash(recipe) } else { Ok(()) });
            };
            let Some(missed) = scales.keys().find(|name| complaint.contains(&format!("'{name}'"))) else {
                return answer;
            };
            self.needed_scales.insert(Tensor::role_of(missed).to_owned());
        }
    }

    fn without_scales(&self, tensors: Formulas) -> (Formulas, Formulas) {
        tensors.into_iter().partition(|(name, _)| !is_scale(name) || self.needed_scales.contains(Tensor::role_of(name)))
    }

    fn run_alive(&mut self, recipe: Recipe) -> Answer<Liveliness> {
        let liveliness = self.probe.run(recipe)?;
        if liveliness.memory < LEAST_MEMORY {
            return Err(Miss::Failed("earlier tokens don't move its logits".into()));
        }
        Ok(liveliness)
    }

    /// With the scales that it isn't given.
    fn fit(&mut self, layers: u32) -> Answer<(Blueprint, Formulas)> {
        let mut blueprint = self.draft.blueprint(&shape(layers, false));
        let base = blueprint.shape.clone();
        let free = Vec::from_iter(base.keys().copied().filter(|dimension| *dimension != Layers));
        let plain = self.probe.tensors(&blueprint, &base, Vec::new())?;
        let formulas =
            fit::fit(&base, &plain, &free, |shape| unless_failed(self.probe.tensors(&blueprint, shape, Vec::new())))?;
        let formulas = formulas.ok_or_else(|| Miss::Failed("its tensors follow no formula".into()))?;
        let followed = fit::followed(&formulas);
        // What has no effect, or can't change, becomes a number.
        for (dimension, value) in base.iter().filter(|(it, _)| !followed.contains(it) && !SHAPELESS.contains(it)) {
            blueprint.settings.values_mut().for_each(|setting| *setting = with_number(setting, *dimension, *value));
            blueprint.shape.remove(dimension);
        }
        blueprint.shape.insert(Vocabulary, base[&Vocabulary]);
        let (tensors, scales) = self.without_scales(formulas);
        Ok((Blueprint { tensors, ..blueprint }, scales))
    }

    /// To the fewest that hold each kind of tensor, and run.
    fn lower_layers(&mut self, blueprint: &mut Blueprint) -> Answer<()> {
        let mut first_layers = BTreeMap::new();
        for name in blueprint.tensors.keys() {
            first_layers.entry(Tensor::role_of(name)).or_insert(Tensor::layer_of(name).unwrap_or(0) as u32);
        }
        let fewest = first_layers.into_values().map(|layer| layer + 1).fold(FEWEST_LAYERS, u32::max);
        for layers in (fewest..blueprint.shape[&Layers]).rev() {
            let mut fewer = blueprint.clone();
            fewer.shape.insert(Layers, layers);
            if unless_failed(self.run_alive(recipe_of(&fewer)))?.is_none() {
                break;
            }
            *blueprint = fewer;
        }
        Ok(())
    }

    /// Some architectures scale their embeddings until no layer matters, or their logits until they are flat or wild.
    fn tune(&mut self, blueprint: &mut Blueprint) -> Answer<()> {
        let mut best = self.probe.run(recipe_of(blueprint))?;
        for _ in 0..TUNINGS {
            let mut tuned = blueprint.clone();
            let octaves_off = (best.deviation / LOGIT_DEVIATION).log2().round().clamp(-8.0, 8.0) as i8;
            match octaves_off {
                0 if best.memory >= GOOD_MEMORY => break,
                0 => tuned.gains.embeddings -= 2,
                _ => tuned.gains.logits -= octaves_off,
            }
            let is_better = |new: &Liveliness| octaves_off != 0 || new.memory > 1.5 * best.memory;
            let Some(new) = unless_failed(self.probe.run(recipe_of(&tuned)))?.filter(is_better) else { break };
            (*blueprint, best) = (tuned, new);
        }
        Ok(())
    }
}

pub fn with_number(setting: &str, dimension: Dimension, value: u32) -> String {
    let pieces = setting.split_inclusive(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    let replaced = |piece: &str| match dimensions_in(piece).eq([dimension]) {
        true => piece.replace(dimension.name(), &value.to_string()),
        false => piece.to_owned(),
    };
    pieces.map(replaced).collect()
}

/// The roles of the weights that are only ever multiplied or looked up whole, which any type can be. Real models keep
/// their routers in F32.
fn matrices(graph: &Graph) -> BTreeSet<String> {
    let mut is_matrix = BTreeMap::<&str, bool>::new();
    for node in graph.nodes.values() {
        let takes_any_type = matches!(node.operation.as_str(), "MUL_MAT" | "MUL_MAT_ID" | "GET_ROWS");
        for (place, argument) in node.arguments.iter().enumerate() {
            let Some(role) = argument.weight.as_deref().map(Tensor::role_of) else { continue };
            let fits = takes_any_type && place == 0 && argument.shape[1] > 1 && !role.starts_with("ffn_gate_inp");
            *is_matrix.entry(role).or_insert(true) &= fits && role.ends_with(".weight");
        }
    }
    is_matrix.into_iter().filter(|(_, is_matrix)| *is_matrix).map(|(role, _)| role.to_owned()).collect()
}
