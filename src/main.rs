fn main() -> std::process::ExitCode {
    pplfuzz::serve_if_worker();
    pplfuzz::main()
}
