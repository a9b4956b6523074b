//! The functions of libllama and ggml that a worker calls, looked up by name.

use std::ffi::{CStr, CString, c_char, c_void};
use std::path::Path;

use super::batch::Batch;
use super::block::Block;

/// Something of llama.cpp's whose inside is never read.
pub type Handle = *mut c_void;
pub type Text = *const c_char;
pub type Lookup<'a> = &'a dyn Fn(&str) -> Option<*const c_void>;

#[repr(C)]
pub struct GgmlParameters {
    pub bytes: usize,
    pub memory: Handle,
    pub no_alloc: bool,
}

#[repr(C)]
pub struct GgufParameters {
    pub no_alloc: bool,
    pub tensors: *mut Handle,
}

/// After `|` come the names that older forks use. Those in `older` are the only ones that the built-in llama.cpp lacks.
macro_rules! functions {
    (
        required { $($name:ident $(| $old:ident)*: fn($($argument:ty),*) $(-> $result:ty)?;)* }
        optional { $($o_name:ident $(| $o_old:ident)*: fn($($o_argument:ty),*) $(-> $o_result:ty)?;)* }
        older { $($p_name:ident $(| $p_old:ident)*: fn($($p_argument:ty),*) $(-> $p_result:ty)?;)* }
    ) => {
        pub struct Functions {
            $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
            $(pub $o_name: Option<unsafe extern "C" fn($($o_argument),*) $(-> $o_result)?>,)*
            $(pub $p_name: Option<unsafe extern "C" fn($($p_argument),*) $(-> $p_result)?>,)*
            /// llama.h has no list of architectures, so this is a C++ function.
            pub llm_arch_name: Option<unsafe extern "C" fn(i32) -> Text>,
        }

        impl Functions {
            /// # Safety
            /// Each address that `lookup` gives is that of llama.cpp's function of that name.
            #[allow(clippy::missing_transmute_annotations)]
            pub unsafe fn find(lookup: Lookup) -> Result<Functions, String> {
                let find = |names: &[&str]| names.iter().find_map(|name| lookup(name));
                let require = |names: &[&str]| find(names).ok_or_else(|| format!("it has no function {}", names[0]));
                unsafe {
                    Ok(Functions {
                        $($name: std::mem::transmute(require(&[stringify!($name) $(, stringify!($old))*])?),)*
                        $($o_name: find(&[stringify!($o_name) $(, stringify!($o_old))*]).map(|it| std::mem::transmute(it)),)*
                        $($p_name: find(&[stringify!($p_name) $(, stringify!($p_old))*]).map(|it| std::mem::transmute(it)),)*
                        llm_arch_name: lookup(ARCHITECTURE_NAME).map(|it| std::mem::transmute(it)),
                    })
                }
            }
        }

        #[cfg(feature = "builtin")]
        pub fn builtin(name: &str) -> Option<*const c_void> {
            #[cfg(not(target_env = "msvc"))]
            unsafe extern "C" {
                fn _Z13llm_arch_name8llm_arch();
            }
            match name {
                $(stringify!($name) => Some(llama_cpp_sys_2::$name as _),)*
                $(stringify!($o_name) => Some(llama_cpp_sys_2::$o_name as _),)*
                #[cfg(not(target_env = "msvc"))]
                ARCHITECTURE_NAME => Some(_Z13llm_arch_name8llm_arch as _),
                _ => None,
            }
        }

        #[cfg(not(feature = "builtin"))]
        pub fn builtin(_: &str) -> Option<*const c_void> {
            None
        }
    };
}

const ARCHITECTURE_NAME: &str = "_Z13llm_arch_name8llm_arch";

// A function ignores an argument that it doesn't expect, so the longer of two signatures serves for both.
functions! {
    required {
        llama_log_set: fn(unsafe extern "C" fn(i32, Text, Handle), Handle);
        llama_backend_init: fn();
        llama_print_system_info: fn() -> Text;
        llama_max_devices: fn() -> usize;
        llama_model_default_params: fn() -> Block;
        llama_context_default_params: fn() -> Block;
        llama_model_load_from_file | llama_load_model_from_file: fn(Text, Block) -> Handle;
        llama_model_free | llama_free_model: fn(Handle);
        llama_model_n_ctx_train | llama_n_ctx_train: fn(Handle) -> i32;
        llama_model_n_embd | llama_n_embd: fn(Handle) -> i32;
        llama_model_rope_type | llama_rope_type: fn(Handle) -> i32;
        llama_vocab_n_tokens | llama_n_vocab: fn(Handle) -> i32;
        llama_vocab_bos | llama_token_bos: fn(Handle) -> i32;
        llama_vocab_get_add_bos | llama_add_bos_token: fn(Handle) -> u8;
        llama_vocab_get_add_eos | llama_add_eos_token: fn(Handle) -> u8;
        llama_tokenize: fn(Handle, *const u8, i32, *mut i32, i32, bool, bool) -> i32;
        llama_token_to_piece: fn(Handle, i32, *mut u8, i32, i32, bool) -> i32;
        llama_init_from_model | llama_new_context_with_model: fn(Handle, Block) -> Handle;
        llama_free: fn(Handle);
        llama_n_ctx: fn(Handle) -> i32;
        llama_n_batch: fn(Handle) -> i32;
        llama_n_ubatch: fn(Handle) -> i32;
        llama_n_seq_max: fn(Handle) -> i32;
        llama_n_threads: fn(Handle) -> i32;
        llama_n_threads_batch: fn(Handle) -> i32;
        llama_pooling_type: fn(Handle) -> i32;
        llama_set_abort_callback: fn(Handle, extern "C" fn(Handle) -> bool, Handle);
        llama_set_embeddings: fn(Handle, bool);
        llama_synchronize: fn(Handle);
        llama_get_logits_ith: fn(Handle, i32) -> *const f32;
        llama_get_embeddings_ith: fn(Handle, i32) -> *const f32;
        llama_memory_clear | llama_kv_self_clear | llama_kv_cache_clear: fn(Handle, bool);
        llama_memory_seq_rm | llama_kv_self_seq_rm | llama_kv_cache_seq_rm: fn(Handle, i32, i32, i32) -> bool;
        llama_memory_seq_cp | llama_kv_self_seq_cp | llama_kv_cache_seq_cp: fn(Handle, i32, i32, i32, i32);
        llama_memory_seq_keep | llama_kv_self_seq_keep | llama_kv_cache_seq_keep: fn(Handle, i32);
        llama_memory_seq_add | llama_kv_self_seq_add | llama_kv_cache_seq_add: fn(Handle, i32, i32, i32, i32);
        llama_memory_seq_pos_max | llama_kv_self_seq_pos_max | llama_kv_cache_seq_pos_max: fn(Handle, i32) -> i32;
        llama_state_get_size: fn(Handle) -> usize;
        llama_state_get_data: fn(Handle, *mut u8, usize) -> usize;
        llama_state_set_data: fn(Handle, *const u8, usize) -> usize;
        llama_state_seq_get_size: fn(Handle, i32, u32) -> usize;
        llama_state_seq_get_data: fn(Handle, *mut u8, usize, i32, u32) -> usize;
        llama_state_seq_set_data: fn(Handle, *const u8, usize, i32, u32) -> usize;
        llama_adapter_lora_init | llama_lora_adapter_init: fn(Handle, Text) -> Handle;

        gguf_init_from_file: fn(Text, GgufParameters) -> Handle;
        gguf_free: fn(Handle);
        ggml_init: fn(GgmlParameters) -> Handle;
        ggml_free: fn(Handle);
        ggml_new_tensor: fn(Handle, u32, i32, *const i64) -> Handle;
        ggml_view_1d: fn(Handle, Handle, i64, usize) -> Handle;
        ggml_add: fn(Handle, Handle, Handle) -> Handle;
        ggml_scale: fn(Handle, Handle, f32) -> Handle;
        ggml_set_input: fn(Handle);
        ggml_new_graph_custom: fn(Handle, usize, bool) -> Handle;
        ggml_build_forward_expand: fn(Handle, Handle);
        ggml_get_name: fn(Handle) -> Text;
        ggml_get_data: fn(Handle) -> *const u8;
        ggml_nbytes: fn(Handle) -> usize;
        ggml_op_desc: fn(Handle) -> Text;
        ggml_op_name: fn(u32) -> Text;
        ggml_type_name: fn(u32) -> Text;
        ggml_fp16_to_fp32_row: fn();
        ggml_backend_cpu_buffer_type: fn() -> Handle;
        ggml_backend_alloc_ctx_tensors_from_buft: fn(Handle, Handle) -> Handle;
        ggml_backend_buft_name: fn(Handle) -> Text;
        ggml_backend_buft_is_host: fn(Handle) -> bool;
        ggml_backend_buffer_name: fn(Handle) -> Text;
        ggml_backend_buffer_is_host: fn(Handle) -> bool;
        ggml_backend_buffer_free: fn(Handle);
        ggml_backend_tensor_get: fn(Handle, *mut u8, usize, usize);
        ggml_backend_tensor_set: fn(Handle, *const u8, usize, usize);
        ggml_backend_supports_op: fn(Handle, Handle) -> bool;
        ggml_backend_graph_compute: fn(Handle, Handle) -> i32;
    }
    optional {
        llama_version: fn() -> Text;
        llama_max_parallel_sequences: fn() -> usize;
        llama_model_get_vocab: fn(Handle) -> Handle;
        llama_model_n_embd_out: fn(Handle) -> i32;
        llama_model_n_swa: fn(Handle) -> i32;
        llama_model_is_recurrent: fn(Handle) -> bool;
        llama_model_is_diffusion: fn(Handle) -> bool;
        llama_model_has_encoder: fn(Handle) -> bool;
        llama_model_init_from_user: fn(Handle, unsafe extern "C" fn(Handle, Handle), Handle, Block) -> Handle;
        llama_n_rs_seq: fn(Handle) -> i32;
        llama_decode: fn(Handle, Batch) -> i32;
        llama_process: fn(Handle, i32, Handle) -> i32;
        llama_batch_ext_init: fn(Handle) -> Handle;
        llama_batch_ext_free: fn(Handle);
        llama_batch_ext_clear: fn(Handle);
        llama_batch_ext_add_token: fn(Handle, i32, i32) -> i32;
        llama_batch_ext_set_pos: fn(Handle, i32, *const i32) -> bool;
        llama_batch_ext_set_output_logits: fn(Handle, i32, bool) -> bool;
        llama_get_memory: fn(Handle) -> Handle;
        llama_memory_seq_pos_min | llama_kv_self_seq_pos_min | llama_kv_cache_seq_pos_min: fn(Handle, i32) -> i32;
        llama_memory_can_shift | llama_kv_self_can_shift | llama_kv_cache_can_shift: fn(Handle) -> bool;
        llama_state_seq_get_size_ext: fn(Handle, i32, u32) -> usize;
        llama_state_seq_get_data_ext: fn(Handle, *mut u8, usize, i32, u32) -> usize;
        llama_state_seq_set_data_ext: fn(Handle, *const u8, usize, i32, u32) -> usize;
        llama_adapter_lora_free | llama_lora_adapter_free: fn(Handle);
        llama_set_adapters_lora: fn(Handle, *const Handle, usize, *const f32) -> i32;

        ggml_version: fn() -> Text;
        ggml_commit: fn() -> Text;
        ggml_graph_add_node: fn(Handle, Handle);
        ggml_get_type_traits: fn(u32) -> *const usize;
        ggml_backend_load: fn(Text) -> Handle;
        ggml_backend_unload: fn(Handle);
        ggml_backend_load_all_from_path: fn(Text);
        ggml_backend_dev_count: fn() -> usize;
        ggml_backend_dev_get: fn(usize) -> Handle;
        ggml_backend_dev_type: fn(Handle) -> i32;
        ggml_backend_dev_name: fn(Handle) -> Text;
        ggml_backend_dev_description: fn(Handle) -> Text;
        ggml_backend_dev_memory: fn(Handle, *mut usize, *mut usize);
        ggml_backend_dev_buffer_type: fn(Handle) -> Handle;
        ggml_backend_dev_backend_reg: fn(Handle) -> Handle;
        ggml_backend_dev_init: fn(Handle, Text) -> Handle;
        ggml_backend_reg_name: fn(Handle) -> Text;
        ggml_backend_reg_get_proc_address: fn(Handle, Text) -> *const c_void;
    }
    older {
        llama_vocab_tokenize: fn(Handle, *const u8, i32, *mut i32, i32, bool, bool) -> i32;
        llama_token_to_piece_vocab: fn(Handle, i32, *mut u8, i32, i32, bool) -> i32;
        llama_model_has_recurrent: fn(Handle) -> bool;
        llama_set_adapter_lora | llama_lora_adapter_set: fn(Handle, Handle, f32) -> i32;
        llama_clear_adapter_lora | llama_lora_adapter_clear: fn(Handle);
        ggml_internal_get_type_traits: fn(u32) -> Block;
        ggml_backend_reg_get_count: fn() -> usize;
        ggml_backend_reg_get_name: fn(usize) -> Text;
        ggml_backend_reg_get_default_buffer_type: fn(usize) -> Handle;
    }
}

impl Functions {
    /// Whether it left llama.cpp before build 5649. It then has kernels and habits of its own, too.
    pub fn is_older_fork(&self) -> bool {
        self.llama_get_memory.is_none()
    }
}

pub fn c_string(text: &str) -> CString {
    CString::new(text).unwrap_or_default()
}

pub fn c_path(path: &Path) -> CString {
    CString::new(path.as_os_str().as_encoded_bytes()).unwrap_or_default()
}

/// # Safety
/// `text` is null, or ends with a NUL and lives for `'a`.
pub unsafe fn borrowed<'a>(text: Text) -> &'a str {
    if text.is_null() { "" } else { unsafe { CStr::from_ptr(text) }.to_str().unwrap_or_default().trim() }
}
