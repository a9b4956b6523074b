//! ggml's tensor types, and the ones among them that a recipe can ask for.

use serde::{Deserialize, Serialize};

use super::ModelError;
use super::dimension::known_by_name;

/// How a tensor's values are stored: in blocks of `block` values that take `bytes` bytes each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TensorType {
    pub id: u32,
    pub name: &'static str,
    pub block: u64,
    pub bytes: u64,
    /// Nominal precision. BF16 counts as 15, which puts it below F16.
    pub bits: u32,
}

macro_rules! tensor_types {
    ($($constant:ident = $id:literal, $name:literal, $block:literal, $bytes:literal, $bits:literal;)*) => {
        impl TensorType {
            $(pub const $constant: Self = Self { id: $id, name: $name, block: $block, bytes: $bytes, bits: $bits };)*
            pub const ALL: &[Self] = &[$(Self::$constant),*];
        }
    };
}

tensor_types! {
    F32 = 0, "f32", 1, 4, 32;
    F16 = 1, "f16", 1, 2, 16;
    Q4_0 = 2, "q4_0", 32, 18, 4;
    Q4_1 = 3, "q4_1", 32, 20, 4;
    Q5_0 = 6, "q5_0", 32, 22, 5;
    Q5_1 = 7, "q5_1", 32, 24, 5;
    Q8_0 = 8, "q8_0", 32, 34, 8;
    Q2_K = 10, "q2_k", 256, 84, 2;
    Q3_K = 11, "q3_k", 256, 110, 3;
    Q4_K = 12, "q4_k", 256, 144, 4;
    Q5_K = 13, "q5_k", 256, 176, 5;
    Q6_K = 14, "q6_k", 256, 210, 6;
    IQ2_XXS = 16, "iq2_xxs", 256, 66, 2;
    IQ2_XS = 17, "iq2_xs", 256, 74, 2;
    IQ3_XXS = 18, "iq3_xxs", 256, 98, 3;
    IQ1_S = 19, "iq1_s", 256, 50, 1;
    IQ4_NL = 20, "iq4_nl", 32, 18, 4;
    IQ3_S = 21, "iq3_s", 256, 110, 3;
    IQ2_S = 22, "iq2_s", 256, 82, 2;
    IQ4_XS = 23, "iq4_xs", 256, 136, 4;
    I8 = 24, "i8", 1, 1, 32;
    I16 = 25, "i16", 1, 2, 32;
    I32 = 26, "i32", 1, 4, 32;
    I64 = 27, "i64", 1, 8, 32;
    F64 = 28, "f64", 1, 8, 32;
    IQ1_M = 29, "iq1_m", 256, 56, 1;
    BF16 = 30, "bf16", 1, 2, 15;
    TQ1_0 = 34, "tq1_0", 256, 54, 1;
    TQ2_0 = 35, "tq2_0", 256, 66, 2;
    MXFP4 = 39, "mxfp4", 32, 17, 4;
    NVFP4 = 40, "nvfp4", 64, 36, 4;
    Q1_0 = 41, "q1_0", 128, 18, 1;
    Q2_0 = 42, "q2_0", 64, 18, 2;
    F8_E4M3 = 43, "f8_e4m3", 1, 1, 8;
}

impl TensorType {
    /// A type that only a fork or a newer llama.cpp knows. Its size is unknown, so it counts for no bytes.
    const fn foreign(id: u32) -> Self {
        Self { id, name: "unknown", block: 1, bytes: 0, bits: 4 }
    }

    pub(super) fn with_id(id: u32) -> Self {
        Self::ALL.iter().copied().find(|known| known.id == id).unwrap_or(Self::foreign(id))
    }

    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.iter().copied().find(|known| known.name.eq_ignore_ascii_case(name))
    }

    /// Whether it takes ggml's own code to read its values.
    pub fn is_coded(self) -> bool {
        self.block > 1 || self == Self::F8_E4M3
    }

    pub(super) fn is_foreign(self) -> bool {
        self.bytes == 0
    }
}

macro_rules! weight_types {
    ($($variant:ident = $stored:ident, $file_type:literal;)*) => {
        /// The type of a generated model's matrices, plainest first.
        #[allow(non_camel_case_types)]
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[serde(into = "&'static str", try_from = "String")]
        pub enum WeightType {
            $($variant),*
        }

        impl WeightType {
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            pub fn tensor_type(self) -> TensorType {
                match self {
                    $(Self::$variant => TensorType::$stored),*
                }
            }

            /// The value of `general.file_type`, which llama.cpp prints.
            pub(super) fn file_type(self) -> u32 {
                match self {
                    $(Self::$variant => $file_type),*
                }
            }
        }
    };
}

weight_types! {
    F32 = F32, 0;
    F16 = F16, 1;
    BF16 = BF16, 32;
    Q8_0 = Q8_0, 7;
    Q4_0 = Q4_0, 2;
    Q4_1 = Q4_1, 3;
    Q5_0 = Q5_0, 8;
    Q2_K = Q2_K, 10;
    Q3_K = Q3_K, 11;
    Q4_K = Q4_K, 14;
    Q5_K = Q5_K, 16;
    Q6_K = Q6_K, 18;
    IQ4_NL = IQ4_NL, 25;
    IQ4_XS = IQ4_XS, 30;
    MXFP4 = MXFP4, 38;
    Q5_1 = Q5_1, 9;
    IQ3_S = IQ3_S, 26;
    IQ3_XXS = IQ3_XXS, 23;
    IQ2_S = IQ2_S, 28;
    IQ2_XS = IQ2_XS, 20;
    IQ2_XXS = IQ2_XXS, 19;
    IQ1_M = IQ1_M, 31;
    IQ1_S = IQ1_S, 24;
    TQ2_0 = TQ2_0, 37;
    TQ1_0 = TQ1_0, 36;
    NVFP4 = NVFP4, 39;
    Q2_0 = Q2_0, 41;
    Q1_0 = Q1_0, 40;
    F8_E4M3 = F8_E4M3, 42;
}

impl WeightType {
    pub fn name(self) -> &'static str {
        self.tensor_type().name
    }

    /// The type of a matrix with rows of this length. Rows that hold no whole number of blocks fall back to a finer
    /// type, as they do in real quantized models.
    pub(super) fn for_rows_of(self, length: u64) -> TensorType {
        let fits = |stored: &TensorType| length.is_multiple_of(stored.block);
        [self.tensor_type(), TensorType::Q8_0].into_iter().find(fits).unwrap_or(TensorType::F16)
    }
}

known_by_name!(WeightType, "weight type");
