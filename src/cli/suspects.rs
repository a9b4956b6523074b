//! A search from a pasted command, in which each flag is a suspect and none is a pin.

use super::sides::{Sides, with_default_threads};
use crate::case::{Knob, ParsedSide, Side, Text};
use crate::generate::Space;
use crate::search::Pasted;

/// What llama-server has without `-np`.
const SERVER_SLOTS: u32 = 4;

pub struct Suspects(ParsedSide);

impl Suspects {
    /// Takes the command's `-b` off the sides. To llama-perplexity it would mean a number of sequences.
    pub fn take_from(sides: &mut Sides) -> Suspects {
        if sides.command.side.knobs.is_set(Knob::Batch) {
            sides.sides.iter_mut().for_each(|side| side.knobs.unset(Knob::Batch));
        }
        Suspects(sides.command.clone())
    }

    /// What `side` has from the flags after `--` stays pinned.
    pub fn has(&self, knob: Knob, side: &Side) -> bool {
        !knob.presents_devices() && (self.0.side.knobs.is_set(knob) || !side.knobs.is_set(knob))
    }

    pub fn as_written(&self, texts: &[Text]) -> Pasted {
        let ParsedSide { side, slots, alternatives, .. } = &self.0;
        let is_server =
            side.build.as_deref().is_some_and(|program| crate::case::program_name(program) == "llama-server");
        Pasted {
            batch: side.knobs.count(Knob::Batch).unwrap_or(u32::MAX),
            slots: slots.unwrap_or(if is_server { SERVER_SLOTS } else { 1 }),
            shares_cache: is_server && slots.is_none(),
            alternatives: alternatives.clone(),
            texts: texts.to_vec(),
        }
    }

    /// With the program's defaults spelled out.
    pub fn command(self) -> ParsedSide {
        let Pasted { slots, shares_cache, .. } = self.as_written(&[]);
        let mut side = with_default_threads(self.0.side);
        if shares_cache && !side.knobs.is_set(Knob::UnifiedCache) {
            side.knobs.set(Knob::UnifiedCache, "on");
        }
        ParsedSide { side, slots: Some(slots), ..self.0 }
    }
}

/// A note for the summary, on the relations that the command's flags chose.
pub fn chosen_routes(command: &ParsedSide, space: &Space) -> Option<String> {
    let chosen = command.routes.iter().filter_map(|(flag, relations)| {
        let names = Vec::from_iter(relations.iter().filter(|it| space.relations.contains(it)).map(|it| it.name()));
        (!names.is_empty()).then(|| format!("{flag} ({})", names.join(", ")))
    });
    let chosen = Vec::from_iter(chosen);
    (!chosen.is_empty()).then(|| format!("relations drawn more often, for {}", chosen.join(", ")))
}
