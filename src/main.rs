fn main() -> std::process::ExitCode {
    apilane::main()
}
