//! Keeps the tables in the docs equal to those in the code. `UPDATE_DOCS=1 scripts/test` rewrites them.

use super::{Draw, Kind, Knob, Relation, Scope};

fn check(page: &str, table: String) {
    const MARK: &str = "<!-- generated -->\n";
    let path = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("docs").join(page);
    let old = std::fs::read_to_string(&path).unwrap();
    let [before, _, after] = old.split(MARK).collect::<Vec<_>>()[..] else { panic!("{page} needs two {MARK}") };
    let new = [before, &table, after].join(MARK);
    if std::env::var_os("UPDATE_DOCS").is_some() {
        std::fs::write(&path, &new).unwrap();
    }
    assert_eq!(std::fs::read_to_string(&path).unwrap(), new, "run with UPDATE_DOCS=1");
}

fn code(words: impl IntoIterator<Item = &'static str>) -> String {
    words.into_iter().map(|word| format!("`{word}`")).collect::<Vec<_>>().join(", ")
}

#[test]
fn the_page_of_knobs_lists_the_knob_table() {
    let row = |knob: &Knob| {
        let spec = knob.spec();
        let spellings = if knob.is_switch() { code([spec.name]) } else { code(spec.flags.iter().copied()) };
        let values = match spec.kind {
            Kind::Choice(choices) => format!(": {}", code(choices.iter().copied())),
            Kind::Toggle { off } if !off.is_empty() => format!("; off with {}", code(off.iter().copied())),
            _ => String::new(),
        };
        let anew = match spec.scope {
            Scope::Run => "",
            Scope::Context => "context",
            Scope::Model => "model",
            Scope::Process => "process",
        };
        let mutated = if spec.draw == Draw::Never { "no" } else { "yes" };
        format!("| {spellings} | {}{values} | {} | {mutated} | {anew} |\n", spec.help, spec.default.unwrap_or_default())
    };
    let head = "| Knob | Meaning | Default | Mutated | Needs a new |\n|---|---|---|---|---|\n";
    check("knobs.md", head.to_owned() + &Knob::ALL.iter().map(row).collect::<String>());
}

#[test]
fn the_page_on_searching_lists_the_relation_table() {
    let row = |relation: &Relation| {
        let knobs = match relation {
            Relation::Switch => "the other mutated [switches](knobs.md#the-table)".into(),
            _ => code(relation.knobs().iter().map(|knob| knob.spelling())),
        };
        format!("| `{relation}` | {} | {} | {knobs} |\n", relation.help(), relation.expect())
    };
    let head = "| Relation | What differs | Expects | Knobs |\n|---|---|---|---|\n";
    check("searching.md", head.to_owned() + &Relation::derived().iter().map(row).collect::<String>());
}
