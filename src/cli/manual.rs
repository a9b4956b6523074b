//! `pplfuzz completions` and `pplfuzz man`

use std::io::Write;

use clap::{Args, CommandFactory};
use clap_complete::Shell;
use clap_mangen::Man;

use super::Cli;
use crate::error::{Exit, IoContext, Result};
use crate::sys::terminal;

#[derive(Debug, Args)]
pub struct CompletionArguments {
    shell: Shell,
}

fn print(bytes: &[u8]) -> Exit {
    terminal::print(bytes);
    Exit::Clean
}

pub fn completions(arguments: CompletionArguments) -> Result<Exit> {
    let mut script = Vec::new();
    clap_complete::generate(arguments.shell, &mut Cli::command(), "pplfuzz", &mut script);
    Ok(print(&script))
}

/// One page, with a section for each command.
pub fn man() -> Result<Exit> {
    let mut cli = Cli::command().disable_help_subcommand(true);
    cli.build();
    let mut page = Vec::new();
    let mut render = || {
        let top = Man::new(cli.clone());
        top.render_title(&mut page)?;
        top.render_name_section(&mut page)?;
        top.render_synopsis_section(&mut page)?;
        top.render_description_section(&mut page)?;
        let leaves = cli.get_subcommands().flat_map(|command| match command.has_subcommands() {
            true => command.get_subcommands().collect(),
            false => vec![command],
        });
        for command in leaves {
            let (mut section, man) = (Vec::new(), Man::new(command.clone()));
            man.render_description_section(&mut section)?;
            man.render_synopsis_section(&mut section)?;
            man.render_options_section(&mut section)?;
            writeln!(page, ".SH {}", command.get_bin_name().unwrap_or(command.get_name()).to_uppercase())?;
            let text = String::from_utf8_lossy(&section).into_owned();
            text.lines()
                .try_for_each(|line| writeln!(page, "{}", if line.starts_with(".SH") { ".PP" } else { line }))?;
        }
        top.render_extra_section(&mut page)
    };
    render().cannot("write", "the man page")?;
    Ok(print(&page))
}
