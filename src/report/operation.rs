//! One wrong operation alone: a case for llama.cpp's test-backend-ops, a program on ggml's API, and a plot.

use minijinja::context;
use serde::Serialize;

use super::escape::{c_string, grouped};
use super::program::set_variable;
use crate::model::TensorType;
use crate::result::{ErrorMap, Finding, Layout, Operation, Region};

/// test-backend-ops reads an operation's number, and versions count differently. This is the order in llama.cpp 1.0.0.
const OPS_OF_1_0_0: &str = "NONE DUP ADD ADD_ID ACC SUB MUL DIV SQR SQRT LOG SIN COS SUM SUM_ROWS CUMSUM MEAN ARGMAX \
    COUNT_EQUAL REPEAT REPEAT_BACK CONCAT SILU_BACK NORM RMS_NORM RMS_NORM_BACK GROUP_NORM L2_NORM MUL_MAT MUL_MAT_ID \
    OUT_PROD SCALE SET CPY CONT RESHAPE VIEW PERMUTE TRANSPOSE GET_ROWS GET_ROWS_BACK SET_ROWS DIAG SOFT_MAX \
    SOFT_MAX_BACK ROPE ROPE_BACK CLAMP CONV_TRANSPOSE_1D IM2COL IM2COL_BACK IM2COL_3D COL2IM_1D CONV_2D CONV_3D \
    CONV_2D_DW CONV_TRANSPOSE_2D POOL_1D POOL_2D POOL_2D_BACK UPSCALE PAD PAD_REFLECT_1D ROLL ARANGE \
    TIMESTEP_EMBEDDING ARGSORT TOP_K LEAKY_RELU TRI FILL FLASH_ATTN_EXT FLASH_ATTN_BACK SSM_CONV SSM_SCAN WIN_PART \
    WIN_UNPART GET_REL_POS ADD_REL_POS RWKV_WKV6 GATED_LINEAR_ATTN RWKV_WKV7 SOLVE_TRI GATED_DELTA_NET \
    LIGHTNING_INDEXER DSV4_HC_COMB DSV4_HC_PRE DSV4_HC_POST TOP_K_MASK UNARY MAP_CUSTOM1 MAP_CUSTOM2 MAP_CUSTOM3 \
    CUSTOM CROSS_ENTROPY_LOSS CROSS_ENTROPY_LOSS_BACK OPT_STEP_ADAMW OPT_STEP_SGD GLU";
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

fn type_number(layout: &Layout) -> u32 {
    TensorType::named(&layout.element_type).map_or(0, |it| it.id)
}

fn joined<T: ToString>(numbers: &[T], between: &str) -> String {
    numbers.iter().map(T::to_string).collect::<Vec<_>>().join(between)
}

/// Each file's name, whose test-backend-ops it is for, and its line.
fn test_cases(operation: &Operation) -> Vec<(&'static str, &'static str, String)> {
    let Operation { node, parameters, inputs, output, .. } = operation;
    let tensor = |layout: &Layout| format!("{} {}", type_number(layout), joined(&layout.shape, " "));
    let sources: Vec<String> = inputs.iter().map(|it| format!("{} {}", tensor(it), joined(&it.strides, " "))).collect();
    let name: String = node.name.chars().map(|c| if c.is_ascii_graphic() { c } else { '_' }).collect();
    let (parameters, sources) = (format!("{} {}", parameters.len(), joined(parameters, " ")), sources.join(" "));
    let line = |op: u32| format!("{op} {} {parameters} {} {sources} {name}\n", tensor(output), inputs.len());
    let newest = (0..).zip(OPS_OF_1_0_0.split(' ')).find(|(_, name)| *name == operation.ggml_op).map(|(op, _)| op);
    let own = Some(operation.ggml_op_number).filter(|own| newest != Some(*own));
    let all = [
        ("test-backend-ops.txt", "llama.cpp 1.0.0", newest),
        ("test-backend-ops-own.txt", "the build that has the fault", own),
    ];
    all.into_iter().filter_map(|(file, build, op)| Some((file, build, line(op?)))).collect()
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
        let for_builds = test_cases(operation).into_iter();
        let mut lines: Vec<String> = for_builds
            .map(|(file, build, _)| format!("test-backend-ops --test-file {file}  # as built from {build}"))
            .collect();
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
