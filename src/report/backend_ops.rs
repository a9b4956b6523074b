//! A wrong operation as a line for `test-backend-ops --test-file`.

use super::operation::joined;
use crate::model::TensorType;
use crate::result::{Layout, Operation};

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

/// Each file's name, whose test-backend-ops it is for, and its line.
pub fn test_cases(operation: &Operation) -> Vec<(&'static str, &'static str, String)> {
    let newest = as_in_1_0_0(operation).as_ref().map(line);
    let own = Some(line(operation)).filter(|own| newest.as_ref() != Some(own));
    let all = [
        ("test-backend-ops.txt", "llama.cpp 1.0.0", newest),
        ("test-backend-ops-own.txt", "the build that has the fault", own),
    ];
    all.into_iter().filter_map(|(file, build, line)| Some((file, build, line?))).collect()
}

/// A test from a file leaves its guard tensors unset, and fails if they hold a NaN. The variable has glibc zero them.
pub fn commands(operation: &Operation) -> Vec<String> {
    let command =
        |(file, build, _)| format!("MALLOC_PERTURB_=255 test-backend-ops --test-file {file}  # as built from {build}");
    test_cases(operation).into_iter().map(command).collect()
}

/// `None` if that release lacks the operation, or this form of it.
fn as_in_1_0_0(operation: &Operation) -> Option<Operation> {
    let ggml_op_number = OPS_OF_1_0_0.split(' ').position(|name| name == operation.ggml_op)? as u32;
    let mut newest = Operation { ggml_op_number, ..operation.clone() };
    // The scans' first parameter counts the states in their output. Older builds leave it 0.
    match (newest.ggml_op.as_str(), &mut newest.inputs[..], newest.parameters[0]) {
        ("SSM_SCAN", [_, _, _, _, _, _, _ids], 0) => newest.parameters[0] = 1,
        ("GATED_DELTA_NET", [_, _, values, _, _, state], 0) => {
            let [size, heads, tokens, sequences] = values.shape;
            let state_rows = newest.output.shape[1].checked_sub(tokens.checked_mul(sequences)?)?;
            newest.parameters[0] = state_rows.checked_div(size.checked_mul(sequences)?)? as i32;
            state.shape = [size, size, heads, sequences];
        }
        ("SSM_SCAN" | "GATED_DELTA_NET", _, 0) => return None,
        _ => {}
    }
    Some(newest)
}

/// test-backend-ops fills a tensor as if it had no gaps, and would read garbage past them. The axes keep their order.
fn packed_strides(layout: &Layout) -> [usize; 4] {
    let stored_as = TensorType::named(&layout.element_type).unwrap_or(TensorType::F32);
    let (mut axes, mut strides, mut next) = ([0, 1, 2, 3], [0; 4], stored_as.bytes as usize);
    axes.sort_by_key(|axis| layout.strides[*axis]);
    for axis in axes {
        strides[axis] = next;
        let block = if axis == 0 { stored_as.block as usize } else { 1 };
        next = next.saturating_mul(layout.shape[axis] as usize / block);
    }
    strides
}

fn line(Operation { node, ggml_op_number, parameters, inputs, output, .. }: &Operation) -> String {
    let tensor = |layout: &Layout| {
        let type_number = TensorType::named(&layout.element_type).map_or(0, |it| it.id);
        format!("{type_number} {}", joined(&layout.shape, " "))
    };
    let sources: Vec<String> =
        inputs.iter().map(|it| format!("{} {}", tensor(it), joined(&packed_strides(it), " "))).collect();
    let name: String = node.name.chars().map(|c| if c.is_ascii_graphic() { c } else { '_' }).collect();
    let (parameters, sources) = (format!("{} {}", parameters.len(), joined(parameters, " ")), sources.join(" "));
    format!("{ggml_op_number} {} {parameters} {} {sources} {name}\n", tensor(output), inputs.len())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn f32s(shape: [i64; 4]) -> Layout {
        let strides =
            [4, 4 * shape[0], 4 * shape[0] * shape[1], 4 * shape[0] * shape[1] * shape[2]].map(|it| it as usize);
        Layout { element_type: "f32".into(), shape, strides, ..Layout::default() }
    }

    fn operation(ggml_op: &str, inputs: &[[i64; 4]], output: [i64; 4]) -> Operation {
        let inputs = inputs.iter().copied().map(f32s).collect();
        Operation { ggml_op: ggml_op.into(), inputs, output: f32s(output), ..Operation::default() }
    }

    #[test]
    fn an_old_delta_net_gets_the_count_and_the_shape_of_its_states() {
        let (heads, gates) = ([16, 2, 5, 3], [1, 2, 5, 3]);
        for (state, count) in [([256, 2, 3, 1], 1), ([512, 4, 3, 1], 4)] {
            let output = [32, 5 * 3 + count * 16 * 3, 1, 1];
            let old = operation("GATED_DELTA_NET", &[heads, heads, heads, gates, gates, state], output);
            let newest = as_in_1_0_0(&old).unwrap();
            assert_eq!((newest.parameters[0], newest.inputs[5].shape), (count as i32, [16, 16, 2, 3]));
            assert_eq!(packed_strides(&newest.inputs[5]), [4, 64, 1024, 2048]);
        }
    }

    #[test]
    fn a_view_loses_its_gaps_and_keeps_the_order_of_its_axes() {
        let packed = |element_type: &str, shape, strides| {
            packed_strides(&Layout { element_type: element_type.into(), shape, strides, ..Layout::default() })
        };
        assert_eq!(packed("f32", [16, 2, 3, 1], [4, 64, 512, 1536]), [4, 64, 128, 384]);
        assert_eq!(packed("f16", [5, 8, 1, 1], [64, 2, 320, 320]), [16, 2, 80, 80]);
        assert_eq!(packed("q8_0", [64, 10, 2, 1], [34, 136, 68, 34816]), [34, 136, 68, 1360]);
    }

    #[test]
    fn a_scan_without_sequence_ids_is_written_for_its_own_build_alone() {
        let files = |inputs: usize| -> Vec<&str> {
            test_cases(&operation("SSM_SCAN", &vec![[1; 4]; inputs], [1; 4])).into_iter().map(|it| it.0).collect()
        };
        assert_eq!(files(6), ["test-backend-ops-own.txt"]);
        assert_eq!(files(7), ["test-backend-ops.txt", "test-backend-ops-own.txt"]);
    }
}
