//! A tensor's values, wherever its bytes lie.

use half::{bf16, f16};

use crate::model::TensorType;

/// A row's place in the three outer dimensions.
pub type RowIndex = [usize; 3];
type Read<'a> = dyn Fn(usize, usize) -> Vec<u8> + 'a;
type Dequantize<'a> = dyn Fn(&[u8], &mut [f32]) + 'a;

pub struct Array<'a> {
    pub stored_as: TensorType,
    pub shape: [usize; 4],
    /// In bytes.
    pub strides: [usize; 4],
    /// Set for a weight, whose values never change.
    pub weight: Option<String>,
    /// From an offset and a length to those bytes.
    pub read: Box<Read<'a>>,
    pub dequantize: Box<Dequantize<'a>>,
}

impl Array<'_> {
    pub fn rows(&self) -> usize {
        self.shape[1..].iter().product()
    }

    pub fn index_of(&self, row: usize) -> RowIndex {
        let [_, first, second, _] = self.shape;
        [row % first, row / first % second, row / first / second]
    }

    /// Where it has fewer rows than `index` asks for, they repeat.
    pub fn row(&self, index: RowIndex) -> Vec<f64> {
        let start = (0..3).map(|axis| index[axis] % self.shape[axis + 1] * self.strides[axis + 1]).sum();
        let (length, width) = (self.shape[0], self.stored_as.bytes as usize);
        let bytes = (self.read)(start, (length / self.stored_as.block as usize - 1) * self.strides[0] + width);
        if self.stored_as.block > 1 {
            let mut values = vec![0.0; length];
            (self.dequantize)(&bytes, &mut values);
            return values.into_iter().map(f64::from).collect();
        }
        let items = (0..length).map(|column| &bytes[column * self.strides[0]..][..width]);
        match self.stored_as {
            TensorType::F16 => items.map(|item| f16::from_bits(bytemuck::pod_read_unaligned(item)).to_f64()).collect(),
            TensorType::BF16 => {
                items.map(|item| bf16::from_bits(bytemuck::pod_read_unaligned(item)).to_f64()).collect()
            }
            TensorType::I32 => items.map(|item| bytemuck::pod_read_unaligned::<i32>(item).into()).collect(),
            TensorType::I64 => items.map(|item| bytemuck::pod_read_unaligned::<i64>(item) as f64).collect(),
            _ => items.map(|item| bytemuck::pod_read_unaligned::<f32>(item).into()).collect(),
        }
    }

    /// Whether [`Self::row`] can read it.
    pub fn is_readable(stored_as: TensorType) -> bool {
        use TensorType as T;
        stored_as.block > 1 || [T::F32, T::F16, T::BF16, T::I32, T::I64].contains(&stored_as)
    }
}
