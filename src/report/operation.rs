//! One wrong operation alone: its files, a program on ggml's API, and a plot.

use minijinja::context;
use serde::Serialize;

use super::backend_ops::{self, test_cases};
use super::escape::{c_string, grouped};
use super::program::set_variable;
use crate::model::TensorType;
use crate::result::{ErrorMap, Finding, Layout, Operation, Region};

const DATA_FILE: &str = "operation.bin";
const PLOT_SIZE: [f64; 2] = [900.0, 240.0];

#[derive(Serialize)]
pub struct OperationFacts {
    sentence: String,
    commands: Vec<String>,
    plot: Option<Plot>,
}

#[derive(Serialize)]
struct Plot {
    width: f64,
    height: f64,
    last_column: usize,
    last_row: usize,
    cells: Vec<Cell>,
}

#[derive(Serialize)]
struct Cell {
    place: [f64; 4],
    opacity: f64,
    title: String,
}

/// Whether the finding's fault is a wrong node, which no comparison of logits need show.
pub fn is_the_fault(finding: &Finding) -> bool {
    finding.own_evidence().comparison.wrong_node().is_some()
}

/// The program is repro.c where there is no other.
fn stem(finding: &Finding) -> &'static str {
    if is_the_fault(finding) { "repro" } else { "operation" }
}

pub fn files(finding: &Finding) -> Vec<(String, Vec<u8>)> {
    let operation = finding.explanation.operation.as_ref();
    let mut files: Vec<(String, Vec<u8>)> = Vec::new();
    files.extend(operation.into_iter().flat_map(test_cases).map(|(name, _, line)| (name.into(), line.into_bytes())));
    let runnable = operation.filter(|operation| !operation.data.is_empty());
    if runnable.is_some() || is_the_fault(finding) {
        files.push((format!("{}.c", stem(finding)), program(finding, runnable).into_bytes()));
    }
    files.extend(runnable.map(|operation| (DATA_FILE.into(), operation.data.to_vec())));
    files
}

/// The commands that compile and run the program.
pub fn commands(finding: &Finding) -> Vec<String> {
    let (stem, folders) = (stem(finding), "-IPREFIX/include -LPREFIX/lib -Wl,-rpath,PREFIX/lib");
    vec![format!("cc {stem}.c -o {stem} {folders} -lggml -lggml-base -ldl"), format!("./{stem} {DATA_FILE}")]
}

pub(super) fn joined<T: ToString>(numbers: &[T], between: &str) -> String {
    numbers.iter().map(T::to_string).collect::<Vec<_>>().join(between)
}

fn program(finding: &Finding, operation: Option<&Operation>) -> String {
    let tensor = |layout: &Layout| {
        let (shape, strides) = (joined(&layout.shape, ", "), joined(&layout.strides, ", "));
        let element_type = TensorType::named(&layout.element_type).map_or("F32".into(), |it| it.name.to_uppercase());
        let buffer = c_string(layout.buffer.as_bytes());
        format!("{{GGML_TYPE_{element_type}, {{{shape}}}, {{{strides}}}, {buffer}, {}}}", layout.is_saved)
    };
    let described = operation.map(|operation| {
        let last_set = operation.parameters.iter().rposition(|it| *it != 0).unwrap_or(0);
        context! {
            op => operation.ggml_op.replace(|c: char| !c.is_ascii_alphanumeric(), "_"),
            parameters => joined(&operation.parameters[..=last_set], ", "),
            inputs => operation.inputs.iter().map(tensor).collect::<Vec<_>>(),
            output => tensor(&operation.output),
            overwrites => operation.overwrites,
            threads => joined(&operation.threads, ", "),
            variables => operation.variables.iter().map(|(name, value)| set_variable(name, value)).collect::<Vec<_>>(),
        }
    });
    super::render("operation.c", context! { operation => described, commands => commands(finding) })
}

impl OperationFacts {
    pub fn of(finding: &Finding) -> Option<OperationFacts> {
        let operation = finding.explanation.operation.as_ref()?;
        let spread = match &operation.errors {
            Some(ErrorMap { checked, wrong, columns, rows, .. }) => format!(
                "Of {} values checked, {} are over their limit, in {} and {} of its output.",
                grouped(*checked as u64),
                grouped(*wrong as u64),
                span("column", *columns),
                span("row", *rows)
            ),
            None => "No single value is over its limit, only their sum with random signs.".into(),
        };
        let mut lines = backend_ops::commands(operation);
        if !operation.data.is_empty() && !is_the_fault(finding) {
            lines.extend(commands(finding));
        }
        let sentence = format!("{}. {spread}", operation.node);
        Some(OperationFacts { sentence, commands: lines, plot: operation.errors.as_ref().map(Plot::of) })
    }
}

fn span(noun: &str, [first, last]: [usize; 2]) -> String {
    if first == last { format!("{noun} {first}") } else { format!("{noun}s {first} to {last}") }
}

impl Plot {
    fn of(ErrorMap { size, regions, .. }: &ErrorMap) -> Plot {
        let size = size.map(|length| length.max(1));
        let along = |axis: usize, [first, last]: [usize; 2]| {
            let scale = PLOT_SIZE[axis] / size[axis] as f64;
            [first as f64, last as f64 - first as f64 + 1.0].map(|it| (it * scale * 10.0).round() / 10.0)
        };
        let cell = |&Region { columns, rows, excess }: &Region| {
            let ([left, width], [top, height]) = (along(0, columns), along(1, rows));
            Cell {
                place: [left, top, width.max(1.0), height.max(1.0)],
                opacity: (35.0 + 25.0 * f64::from(excess).log10()).clamp(35.0, 100.0).round() / 100.0,
                title: format!(
                    "In {} and {}: up to {excess:.1e} times the limit",
                    span("column", columns),
                    span("row", rows)
                ),
            }
        };
        let ([width, height], cells) = (PLOT_SIZE, regions.iter().map(cell).collect());
        Plot { width, height, last_column: size[0] - 1, last_row: size[1] - 1, cells }
    }
}
