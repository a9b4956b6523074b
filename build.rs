//! Tells the tests where the built-in llama.cpp's headers are. They compile each kind of repro.c against those.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    if let Some(root) = std::env::var_os("DEP_LLAMA_ROOT") {
        println!("cargo::rustc-env=PPLFUZZ_BUILTIN_HEADERS={}", std::path::Path::new(&root).join("include").display());
    }
}
