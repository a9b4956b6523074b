//! What a llama.cpp program's `--help` says of its flags.

#[derive(Clone, Debug, Default)]
pub struct Help(Vec<Listing>);

#[derive(Clone, Debug, Default)]
pub struct Listing {
    /// A flag without a value may be listed together with its opposite.
    pub spellings: Vec<String>,
    /// Empty where it takes no value.
    pub placeholder: String,
    /// The `LLAMA_ARG_*` variable that sets it too.
    pub variable: Option<String>,
}

/// Descriptions are indented further, and may hold a dash of their own.
const MOST_INDENT: usize = 2;

impl Help {
    pub fn parse(help: &str) -> Help {
        let mut listings: Vec<Listing> = Vec::new();
        for line in help.lines() {
            let text = line.trim_start();
            if line.len() - text.len() <= MOST_INDENT && text.starts_with('-') && !text.starts_with("---") {
                listings.push(Listing::parse(text));
            } else if let (Some(name), Some(last)) = (text.strip_prefix("(env: "), listings.last_mut()) {
                last.variable = Some(name.trim_end().trim_end_matches(')').to_owned());
            }
        }
        Help(listings)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn of(&self, flag: &str) -> Option<&Listing> {
        self.0.iter().find(|listing| listing.spellings.iter().any(|spelling| spelling == flag))
    }

    pub fn of_variable(&self, name: &str) -> Option<&Listing> {
        self.0.iter().find(|listing| listing.variable.as_deref() == Some(name))
    }

    pub fn flags(&self) -> impl Iterator<Item = &String> {
        self.0.iter().flat_map(|listing| &listing.spellings)
    }
}

impl Listing {
    fn parse(mut rest: &str) -> Listing {
        let mut spellings = Vec::new();
        while rest.starts_with('-') {
            let (word, after) = rest.split_once(' ').unwrap_or((rest, ""));
            spellings.push(word.trim_end_matches(',').to_owned());
            rest = if word.ends_with(',') { after.trim_start() } else { after };
        }
        // A placeholder follows after one space, and the description after more.
        let placeholder = rest.split("  ").next().filter(|_| !rest.starts_with(' ')).unwrap_or_default();
        Listing { spellings, placeholder: placeholder.trim_end().to_owned(), variable: None }
    }

    /// How many values follow the flag, as in `START END`.
    pub fn values(&self) -> usize {
        match self.placeholder.chars().all(|c| c.is_ascii_uppercase() || "_ ".contains(c)) {
            true => self.placeholder.split_whitespace().count(),
            false => 1,
        }
    }

    /// Older builds take such a flag bare, as with `-fa [on|off|auto]`.
    pub fn may_be_bare(&self) -> bool {
        self.placeholder.starts_with('[') && self.placeholder.contains('|')
    }

    /// The words that do what its variable does with this value.
    pub fn words_for(&self, value: &str) -> Vec<String> {
        let (first, last) = (self.spellings.first(), self.spellings.last());
        let opposite = || {
            let names_itself = |last: &&String| self.spellings.contains(&last.replacen("--no-", "--", 1));
            last.filter(|last| last.starts_with("--no-")).filter(names_itself)
        };
        match (self.values(), value) {
            (0, "1" | "true" | "on" | "enabled") => first.cloned().into_iter().collect(),
            (0, _) => opposite().cloned().into_iter().collect(),
            _ => first.cloned().into_iter().chain([value.to_owned()]).collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_help_gives_each_spelling_and_how_many_values_it_takes() {
        let help = Help::parse(
            "----- common -----\n-fa,   --flash-attn         turn it on\n     -x in a description\n\
             --repack, -nr, --no-repack\n     (env: LLAMA_ARG_REPACK)\n  -ot --override <a b>=<c>,...\n\
             -t,    --threads N      how many\n--range START END\n",
        );
        assert_eq!(help.flags().count(), 10);
        let values = ["-fa", "-nr", "--override", "-t", "--range"].map(|flag| help.of(flag).unwrap().values());
        assert_eq!(values, [0, 0, 1, 1, 2]);
        let repack = help.of_variable("LLAMA_ARG_REPACK").unwrap();
        assert_eq!([repack.words_for("1"), repack.words_for("off")], [["--repack"], ["--no-repack"]]);
    }
}
