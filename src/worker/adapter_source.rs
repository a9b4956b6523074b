//! The adapter's source for one build's headers, and how it is compiled. build.rs uses this file too.

use std::collections::BTreeSet;

use crate::case::{Conversion, Kind, Knob, Scope};

const TEMPLATE: &str = include_str!("adapter.c");
const FIELDS_MARK: &str = "    /* FIELDS */\n";
/// repro.c has these two as well.
pub const EMBEDDING_READER: &str = include_str!("embedding.c");
pub const LORA_WRITER: &str = include_str!("lora.c");

/// With no way to unwind through the adapter, a C++ exception from llama.cpp ends as it would in its own programs:
/// `std::terminate` prints what was thrown. Otherwise Rust would abort with words about itself.
pub const COMPILER_FLAGS: [&str; 3] =
    ["-fno-asynchronous-unwind-tables", "-fno-unwind-tables", "-fno-optimize-sibling-calls"];

fn words(source: &str) -> impl Iterator<Item = &str> {
    source.split(|c: char| !c.is_ascii_alphanumeric() && c != '_')
}

/// `headers` is the text of llama.h and ggml.h. What they don't name, outside their line comments, is left out.
pub fn for_headers(headers: &str) -> String {
    let named: BTreeSet<&str> = headers.lines().filter_map(|line| line.split("//").next()).flat_map(words).collect();
    let is_supported = |word: &&str| word.strip_prefix("HAS_").is_some_and(|wanted| named.contains(wanted));
    let macros: BTreeSet<&str> = words(TEMPLATE).filter(is_supported).collect();
    let macros: String = macros.into_iter().map(|name| format!("#define {name}\n")).collect();
    let fields: String = Knob::ALL.iter().filter_map(|knob| setter(*knob, &named)).collect();
    macros
        + &TEMPLATE
            .replace(FIELDS_MARK, &fields)
            .replace("/* EMBEDDING */\n", EMBEDDING_READER)
            .replace("/* LORA */\n", LORA_WRITER)
}

/// The branch of `set` for a knob that is one field.
fn setter(knob: Knob, named: &BTreeSet<&str>) -> Option<String> {
    let spec = knob.spec();
    let (field, conversion) = spec.field.filter(|(field, _)| named.contains(field))?;
    let (name, field) = (spec.name, format!("{}->{field}", if spec.scope == Scope::Model { "m" } else { "c" }));
    let value = match conversion {
        Conversion::Integer => "atoll(value)",
        Conversion::Float => "strtof(value, NULL)",
        Conversion::Reciprocal => "1.0f / strtof(value, NULL)",
        Conversion::TrueIfOn => "on",
        Conversion::FalseIfOn => "!on",
        Conversion::Constant(prefix) => {
            let Kind::Choice(choices) = spec.kind else { return None };
            let constants = choices.iter().map(|choice| (choice, format!("{prefix}{}", choice.to_uppercase())));
            let branches =
                constants.filter(|(_, constant)| named.contains(constant.as_str())).map(|(choice, constant)| {
                    format!("    else if (IS(\"{name}\") && VALUE_IS(\"{choice}\")) {field} = {constant};\n")
                });
            let refusal =
                format!("    else if (IS(\"{name}\")) return complain(\"this build has no {name} %s\", value);\n");
            return Some(branches.chain([refusal]).collect());
        }
    };
    Some(format!("    else if (IS(\"{name}\")) {field} = {value};\n"))
}
