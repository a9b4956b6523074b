//! Finds a field by writing a value at one offset after another, until llama.cpp shows that field's effect.
//!
//! A wrong offset can kill the worker. So each trial is announced, and the parent asks again without the fatal ones.

use std::collections::BTreeSet;
use std::io;
use std::rc::Rc;

use super::block::{BLOCK_BYTES, Block, Value};
use super::functions::{GgufParameters, borrowed, c_path};
use super::layout::{Layout, Place};
use super::log::captured;
use super::{Api, Context, Model};
use crate::model::{ByteOrder, Header, Recipe, Tensor, TensorType, WeightType};
use crate::result::Stage;
use crate::sys::files::Lent;
use crate::worker::feed::{Entry, Llama};
use crate::worker::outbox;
use crate::worker::protocol::Response;

/// Offsets tried for one field.
const MOST_TRIALS: usize = 24;

/// What a trial starts from.
#[derive(Clone)]
pub struct Scene {
    pub family: &'static str,
    /// The last thing that is done.
    pub until: Stage,
    /// Those that haven't been found are left out.
    pub fields: Vec<(&'static str, Value)>,
    pub is_on_gpu: bool,
}

impl Scene {
    pub fn with(&self, fields: impl IntoIterator<Item = (&'static str, Value)>) -> Scene {
        Scene { fields: self.fields.iter().copied().chain(fields).collect(), ..self.clone() }
    }

    pub fn until(&self, until: Stage) -> Scene {
        Scene { until, ..self.clone() }
    }
}

/// What a trial showed.
#[derive(Default)]
pub struct Seen {
    /// Whether it got through its scene.
    pub is_whole: bool,
    pub log: String,
    pub trained_context: i32,
    /// What the getters say of the [essential](super::ESSENTIAL) fields.
    pub counts: [i32; 6],
    pub nodes: usize,
    /// The parameters of a ROPE node.
    pub rope: [i32; 16],
}

/// What an offset must hold in the defaults, to be worth a trial.
#[derive(Clone, Copy)]
pub enum Usual {
    Integer(fn(i32) -> bool),
    Float(fn(f32) -> bool),
    Flag(Option<bool>),
    Null,
}

#[derive(Clone, Copy)]
pub struct Sought {
    pub field: &'static str,
    pub is_of_model: bool,
    /// The search starts at the first of these that has been found, since structs grow and rarely change their order.
    pub near: &'static [&'static str],
    pub usual: Usual,
    pub value: Value,
}

pub struct Probe {
    pub api: &'static Api,
    pub layout: Layout,
    spent: BTreeSet<String>,
    models: Vec<(&'static str, Lent)>,
}

impl Probe {
    pub fn new(api: &'static Api, families: &[&'static str], spent: BTreeSet<String>) -> io::Result<Probe> {
        let write = |family| {
            let bytes = Recipe::new(family, WeightType::F32, 0).and_then(|recipe| recipe.to_gguf());
            Ok((family, Lent::new(&ByteOrder::NATIVE.of_gguf(bytes.map_err(io::Error::other)?)?)?))
        };
        let models = families.iter().copied().map(write).collect::<io::Result<_>>()?;
        Ok(Probe { api, layout: Layout { had_gpu: api.functions.has_gpu(), ..Layout::default() }, spent, models })
    }

    /// Announces a trial, unless it is spent.
    fn begins(&self, trial: String, is_on_gpu: bool) -> bool {
        !self.spent.contains(&trial) && outbox::send(&Response::Trying { trial, is_on_gpu }).is_ok()
    }

    fn defaults(&self, is_of_model: bool) -> Block {
        let functions = &self.api.functions;
        unsafe {
            if is_of_model {
                (functions.llama_model_default_params)()
            } else {
                (functions.llama_context_default_params)()
            }
        }
    }

    /// `name` is the same for the same trial in every worker.
    pub fn watch(&self, name: &str, scene: &Scene) -> Seen {
        let mut seen = Seen::default();
        if self.begins(name.into(), scene.is_on_gpu) {
            (seen.is_whole, seen.log) = captured(|| self.play(scene, &mut seen).is_some());
        }
        seen
    }

    fn play(&self, scene: &Scene, seen: &mut Seen) -> Option<()> {
        let (functions, mut blocks) = (&self.api.functions, [false, true].map(|it| self.defaults(it)));
        for (field, value) in &scene.fields {
            self.layout.offsets.get(*field).inspect(|it| blocks[usize::from(it.is_of_model)].put(it.offset, *value));
        }
        let path = self.models.iter().find(|(family, _)| *family == scene.family)?.1.path();
        let handle = unsafe { (functions.llama_model_load_from_file)(c_path(&path).as_ptr(), blocks[1]) };
        let model = Rc::new(Model::of(self.api, handle, &path, None)?);
        seen.trained_context = unsafe { (functions.llama_model_n_ctx_train)(handle) };
        if scene.until == Stage::Load {
            return Some(());
        }
        let mut context = Context::with(&model, blocks[0], false)?;
        let getters = [
            functions.llama_n_ctx,
            functions.llama_n_batch,
            functions.llama_n_ubatch,
            functions.llama_n_seq_max,
            functions.llama_n_threads,
            functions.llama_n_threads_batch,
        ];
        seen.counts = getters.map(|getter| unsafe { getter(context.handle) });
        if scene.until == Stage::Context {
            return Some(());
        }
        let tokens = model.tokenize(b"the", false);
        let entry = |(position, token): (i32, &i32)| Entry { token: *token, position, sequence: 0, wants_logits: true };
        let code = context.decode_observed(&Vec::from_iter((0..).zip(&tokens).map(entry)), &mut |node, _| {
            seen.nodes += 1;
            (node.operation == "ROPE").then(|| seen.rope = node.parameters());
            false
        });
        let last = unsafe { (functions.llama_memory_seq_pos_max)(context.memory, 0) };
        (code == 0 && last + 1 == tokens.len() as i32 && context.logits(last as usize).is_ok()).then_some(())
    }

    fn candidates(&self, sought: &Sought) -> Vec<usize> {
        let (block, size) = (self.defaults(sought.is_of_model), sought.value.size());
        let is_usual = |at: &usize| match sought.usual {
            Usual::Integer(is_usual) => is_usual(block.read(*at)),
            Usual::Float(is_usual) => is_usual(block.read(*at)),
            Usual::Flag(wanted) => {
                let byte = block.read::<u8>(*at);
                wanted.map_or(byte <= 1, |wanted| byte == u8::from(wanted)) && block.is_among_flags(*at)
            }
            Usual::Null => block.read::<usize>(*at) == 0,
        };
        let taken = || self.layout.offsets.values().filter(|place| place.is_of_model == sought.is_of_model);
        let is_free = |at: &usize| taken().all(|place| place.offset + place.size <= *at || at + size <= place.offset);
        let start = sought.near.iter().find_map(|field| self.layout.offsets.get(*field)).map_or(0, |it| it.offset);
        let mut offsets = Vec::from_iter((0..BLOCK_BYTES).step_by(size).filter(is_free).filter(is_usual));
        offsets.sort_by_key(|at| (at.abs_diff(start), *at < start));
        offsets.truncate(MOST_TRIALS);
        offsets
    }

    /// `shows` must be false of the scene by itself. Says whether the field was found.
    pub fn find(&mut self, sought: Sought, scene: &Scene, shows: impl Fn(&Seen) -> bool) -> bool {
        let (Sought { field, is_of_model, value, .. }, size) = (sought, sought.value.size());
        let scene = scene.with([(field, value)]);
        for offset in self.candidates(&sought) {
            self.layout.offsets.insert(field.into(), Place { is_of_model, offset, size });
            if shows(&self.watch(&format!("{field} at {offset}"), &scene)) {
                return true;
            }
        }
        self.layout.offsets.remove(field);
        false
    }

    /// Whether ggml reads a file with a tensor of this type, and calls it what we do. Asking for the name alone may abort.
    pub fn has_type(&self, stored_as: TensorType) -> io::Result<bool> {
        let tensor = Tensor { name: "t".into(), dimensions: vec![stored_as.block], stored_as, offset: 0 };
        let header = Header { tensors: vec![tensor], ..Header::default() };
        let (functions, file) = (&self.api.functions, Lent::new(&ByteOrder::NATIVE.of_header(&header.encode())?)?);
        if !self.begins(format!("the type {}", stored_as.name), false) {
            return Ok(false);
        }
        let only_header = GgufParameters { no_alloc: true, tensors: std::ptr::null_mut() };
        let (read, _) =
            captured(|| unsafe { (functions.gguf_init_from_file)(c_path(&file.path()).as_ptr(), only_header) });
        Ok(!read.is_null() && {
            unsafe { (functions.gguf_free)(read) };
            unsafe { borrowed((functions.ggml_type_name)(stored_as.id)) }.eq_ignore_ascii_case(stored_as.name)
        })
    }
}
