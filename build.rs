//! Compiles the adapter against the built-in llama.cpp's headers.

#[cfg(feature = "builtin")]
#[path = "src/worker/probes.rs"]
mod probes;

fn main() {
    println!("cargo::rerun-if-changed=src/worker/adapter.c");
    #[cfg(feature = "builtin")]
    {
        let root = std::env::var_os("DEP_LLAMA_ROOT").expect("llama-cpp-sys-2 says where it installed llama.cpp");
        let include = std::path::Path::new(&root).join("include");
        let header = std::fs::read_to_string(include.join("llama.h")).expect("llama-cpp-sys-2 installs llama.h");
        // The tests compile each kind of repro.c against these.
        println!("cargo::rustc-env=PPLFUZZ_BUILTIN_HEADERS={}", include.display());
        let mut compiler = cc::Build::new();
        for name in probes::supported_macros(include_str!("src/worker/adapter.c"), &header) {
            compiler.define(name, None);
        }
        for flag in probes::COMPILER_FLAGS {
            compiler.flag(flag);
        }
        compiler.file("src/worker/adapter.c").include(include).compile("pplfuzz_adapter");
    }
}
