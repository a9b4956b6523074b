//! From knobs to the parameters of a model or a context.

use super::block::{Block, Value};
use super::functions::{Functions, Handle};
use super::layout::{Layout, fields_of};
use super::lists::Lists;
use super::{Api, watching};
use crate::case::{Conversion, EXPERT_TENSORS, Knob};
use crate::worker::protocol::Settings;

pub struct Parameters {
    pub block: Block,
    pub lists: Lists,
    pub wants_process: bool,
    /// Why a setting was left out, on a build that is expected to fail before that matters.
    pub omission: Option<String>,
}

pub extern "C" fn no_progress_dots(_: f32, _: Handle) -> bool {
    true
}

impl Parameters {
    pub fn of_model(api: &Api, settings: &Settings) -> Result<Parameters, String> {
        let quiet = ("progress_callback", Value::Pointer(no_progress_dots as _));
        Parameters::new(unsafe { (api.functions.llama_model_default_params)() }, quiet, api, settings)
    }

    pub fn of_context(api: &Api, settings: &Settings) -> Result<Parameters, String> {
        // llama-perplexity's default, not the library's.
        let small_window = ("swa_full", Value::Flag(false));
        Parameters::new(unsafe { (api.functions.llama_context_default_params)() }, small_window, api, settings)
    }

    fn new(mut block: Block, ours: (&str, Value), api: &Api, settings: &Settings) -> Result<Parameters, String> {
        let Api { functions, layout, .. } = api;
        layout.offsets.get(ours.0).inspect(|place| block.put(place.offset, ours.1));
        let mut parameters = Parameters { block, lists: Lists::default(), wants_process: false, omission: None };
        let mut fields = Vec::new();
        for (key, value) in settings {
            fields.extend(parameters.take(functions, layout, key, value)?);
        }
        for (field, value) in fields.into_iter().chain(parameters.lists.close()) {
            let lacking = || format!("pplfuzz could not find the field {field} in this build; try --engine tool");
            match layout.offsets.get(field) {
                Some(place) => parameters.block.put(place.offset, value),
                None if layout.idle.contains(field) && (layout.had_gpu || !functions.has_gpu()) => {}
                None if layout.is_of_broken_build() => parameters.omission = Some(lacking()),
                None => return Err(lacking()),
            }
        }
        Ok(parameters)
    }

    /// One knob, or one item of a list. Returns the field that it sets, unless it went elsewhere.
    fn take(
        &mut self,
        functions: &Functions,
        layout: &Layout,
        key: &str,
        text: &str,
    ) -> Result<Option<(&'static str, Value)>, String> {
        let (is_on, lists) = (text == "on", &mut self.lists);
        let number = || text.parse::<u32>().map_err(|_| format!("{key} takes a whole number, not {text}"));
        let knob = match key {
            "sequences" => return Ok(Some(("n_seq_max", Value::Integer(number()? as i32)))),
            "trace" => return Ok(Some(("cb_eval", Value::Pointer(watching::on_node as _)))),
            _ => Knob::named(key).ok_or_else(|| format!("there is no knob {key}"))?,
        };
        match knob {
            Knob::Devices => lists.add_named_device(functions, text)?,
            Knob::TensorSplit => lists.add_share(functions, text)?,
            Knob::OverrideTensor => lists.add_placement(functions, text)?,
            Knob::OverrideKv => lists.add_override(text)?,
            Knob::CpuExperts if is_on => lists.add_placement(functions, &format!("{EXPERT_TENSORS}=CPU"))?,
            Knob::CpuExpertLayers => (0..number()?)
                .try_for_each(|layer| lists.add_placement(functions, &format!(r"blk\.{layer}{EXPERT_TENSORS}=CPU")))?,
            Knob::BatchCalls => self.wants_process = text == "process",
            Knob::CpuExperts => {}
            _ => return field(knob, text, layout).map(Some),
        }
        Ok(None)
    }
}

fn field(knob: Knob, text: &str, layout: &Layout) -> Result<(&'static str, Value), String> {
    let (is_on, name, fields) = (text == "on", knob.spec().name, fields_of(knob));
    let field = fields.iter().find(|field| layout.has_field(field)).or(fields.first());
    let field = *field.ok_or_else(|| format!("{name} is no setting of libllama"))?;
    let refusal = || format!("this build has no {name} {text}");
    let float = || text.trim().parse::<f32>().map_err(|_| refusal());
    let value = match (field, knob.spec().field.map(|(_, conversion)| conversion)) {
        ("flash_attn_type", _) if text == "auto" => Value::Integer(-1),
        ("flash_attn_type", _) => Value::Integer(is_on.into()),
        ("load_mode", _) => Value::Integer((!is_on).into()),
        ("flash_attn", _) | (_, Some(Conversion::TrueIfOn)) => Value::Flag(is_on),
        ("use_mmap", _) | (_, Some(Conversion::FalseIfOn)) => Value::Flag(!is_on),
        (_, Some(Conversion::Integer) | None) => Value::Integer(text.parse::<u32>().map_err(|_| refusal())? as i32),
        (_, Some(Conversion::Float)) => Value::Float(float()?),
        (_, Some(Conversion::Reciprocal)) => Value::Float(1.0 / float()?),
        (_, Some(Conversion::Constant(prefix))) => {
            match layout.constants.get(&(prefix.to_owned() + &text.to_uppercase())) {
                Some(number) => Value::Integer(*number),
                None if layout.offsets.contains_key(field) => return Err(refusal()),
                // It won't be written.
                None => Value::Integer(0),
            }
        }
    };
    Ok((field, value))
}
