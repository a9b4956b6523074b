//! Compiles the adapter against the built-in llama.cpp's headers.

#[cfg(feature = "builtin")]
#[path = "src/worker/adapter_source.rs"]
mod adapter_source;

/// The knob table, of which the adapter needs only a part.
#[cfg(feature = "builtin")]
#[path = "src/case"]
#[allow(dead_code)]
mod case {
    mod knob_table;
    mod limits;
    pub use knob_table::*;
}

fn main() {
    println!("cargo::rerun-if-changed=src/worker/adapter.c");
    println!("cargo::rerun-if-changed=src/worker/lora.c");
    println!("cargo::rerun-if-changed=src/worker/embedding.c");
    #[cfg(feature = "builtin")]
    {
        use std::path::PathBuf;

        let folder = |variable| PathBuf::from(std::env::var_os(variable).expect("cargo and llama-cpp-sys-2 set these"));
        let (include, source) = (folder("DEP_LLAMA_ROOT").join("include"), folder("OUT_DIR").join("adapter.c"));
        let read = |name| std::fs::read_to_string(include.join(name)).expect("llama-cpp-sys-2 installs its headers");
        let headers = ["llama.h", "ggml.h"].map(read).concat();
        std::fs::write(&source, adapter_source::for_headers(&headers)).expect("room for the adapter's source");
        // The tests compile each kind of repro.c against these.
        println!("cargo::rustc-env=PPLFUZZ_BUILTIN_HEADERS={}", include.display());
        cc::Build::new().file(source).include(include).flags(adapter_source::COMPILER_FLAGS).compile("pplfuzz_adapter");
    }
}
