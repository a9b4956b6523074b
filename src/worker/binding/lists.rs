//! The lists that a model's parameters point to. llama.cpp keeps those pointers, so a list lives as long as its model.

use std::ffi::CString;
use std::ptr::null_mut;

use super::block::{BLOCK_BYTES, Value};
use super::functions::{Functions, Handle, borrowed, c_string};

const MAX_TEXT_BYTES: usize = 128;

/// `llama_model_kv_override`. Its value is a union, of which the text is the largest member.
#[derive(Clone, Copy)]
#[repr(C)]
struct Override {
    tag: u32,
    key: [u8; MAX_TEXT_BYTES],
    value: [u64; MAX_TEXT_BYTES / 8],
}

#[derive(Default)]
pub struct Lists {
    devices: Option<Vec<Handle>>,
    shares: Option<Vec<f32>>,
    placements: Option<Vec<[Handle; 2]>>,
    patterns: Vec<CString>,
    overrides: Option<Vec<Override>>,
}

fn unknown_device(functions: &Functions, name: &str) -> String {
    let others = functions.units().into_iter().filter(|unit| !unit.is_cpu).map(|unit| format!(", {}", unit.name));
    format!("there is no device {name:.100}; this build has CPU (spelled `none` in -dev){}", String::from_iter(others))
}

fn padded(bytes: &[u8]) -> Option<[u8; MAX_TEXT_BYTES]> {
    (bytes.len() < MAX_TEXT_BYTES).then(|| std::array::from_fn(|index| bytes.get(index).copied().unwrap_or(0)))
}

impl Lists {
    /// With `None`, the list exists and may stay empty.
    pub fn add_device(&mut self, device: Option<Handle>) {
        self.devices.get_or_insert_default().extend(device);
    }

    pub fn add_named_device(&mut self, functions: &Functions, name: &str) -> Result<(), String> {
        let named = functions.units().into_iter().find(|unit| !unit.is_cpu && unit.name.eq_ignore_ascii_case(name));
        (name == "none" || named.is_some()).then_some(()).ok_or_else(|| unknown_device(functions, name))?;
        self.add_device(named.map(|unit| unit.device));
        Ok(())
    }

    pub fn add_share(&mut self, functions: &Functions, share: &str) -> Result<(), String> {
        let shares = self.shares.get_or_insert_default();
        if shares.len() >= unsafe { (functions.llama_max_devices)() } {
            return Err(format!("-ts has more shares than llama.cpp has devices, at {share}"));
        }
        shares.push(share.trim().parse().map_err(|_| format!("-ts takes numbers, not {share}"))?);
        Ok(())
    }

    /// One `PATTERN=BUFFER`.
    pub fn add_placement(&mut self, functions: &Functions, item: &str) -> Result<(), String> {
        let (pattern, name) = item.split_once('=').ok_or_else(|| format!("-ot takes PATTERN=BUFFER, not {item}"))?;
        let is_named = |buffers: &Handle| unsafe { borrowed((functions.ggml_backend_buft_name)(*buffers)) == name };
        let buffers = functions.units().into_iter().filter_map(|unit| functions.buffer_type(unit)).find(is_named);
        let (pattern, buffers) = (c_string(pattern), buffers.ok_or_else(|| unknown_device(functions, name))?);
        self.placements.get_or_insert_default().push([pattern.as_ptr().cast_mut().cast(), buffers]);
        self.patterns.push(pattern);
        Ok(())
    }

    /// One `KEY=TYPE:VALUE`.
    pub fn add_override(&mut self, item: &str) -> Result<(), String> {
        let parse = || {
            let (key, (kind, text)) = item.split_once('=').and_then(|(key, it)| Some((key, it.split_once(':')?)))?;
            let (tag, value) = match kind {
                "int" => (0, padded(&text.parse::<i64>().ok()?.to_ne_bytes())),
                "float" => (1, padded(&text.parse::<f64>().ok()?.to_ne_bytes())),
                "bool" => (2, padded(&[u8::from(text == "true")])),
                "str" => (3, padded(text.as_bytes())),
                _ => return None,
            };
            Some(Override { tag, key: padded(key.as_bytes())?, value: bytemuck::cast(value?) })
        };
        let complaint = || format!("--override-kv takes KEY=TYPE:VALUE with int, float, bool or str, not {item}");
        self.overrides.get_or_insert_default().push(parse().ok_or_else(complaint)?);
        Ok(())
    }

    /// Ends each list, and gives it with the name of its field. Nothing may be added afterwards.
    pub fn close(&mut self) -> Vec<(&'static str, Value)> {
        // Many zeros, since the probe hands a list to fields that read it as another kind.
        fn close<T: Copy>(list: &mut Option<Vec<T>>, end: T) -> Option<Value> {
            let list = list.as_mut()?;
            list.resize(list.len() + 1 + BLOCK_BYTES / size_of::<T>(), end);
            Some(Value::Pointer(list.as_ptr().cast()))
        }
        let lists = [
            ("devices", close(&mut self.devices, null_mut())),
            ("tensor_split", close(&mut self.shares, 0.0)),
            ("tensor_buft_overrides", close(&mut self.placements, [null_mut(); 2])),
            ("kv_overrides", close(&mut self.overrides, Override { tag: 0, key: [0; _], value: [0; _] })),
        ];
        lists.into_iter().filter_map(|(field, list)| Some((field, list?))).collect()
    }
}
