//! Checks that the thread count changes no bit: `cargo run --release --example sweep_threads MODEL TEXT [BUILD]`

use std::path::Path;

use pplfuzz::Expect;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    pplfuzz::serve_if_worker();
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [model, text, build @ ..] = &arguments[..] else {
        return Err("give a model, a text and perhaps a build".into());
    };
    let side = |threads: u32| format!("{} -c 64 --chunks 2 -t {threads}", build.join(" "));
    for threads in [2, 3, 8, 16] {
        let outcome = pplfuzz::compare(Path::new(model), Path::new(text), &side(1), &side(threads), Expect::Identical)?;
        println!("{threads:>2} threads: {}", outcome.verdict);
        if outcome.is_finding {
            return Err(outcome.report.into());
        }
    }
    Ok(())
}
