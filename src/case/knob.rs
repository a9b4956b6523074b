//! A knob's names, and the checks of its values.

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::knob_table::{Draw, Kind, Knob};

const MAX_VALUE_BYTES: usize = 16 * 1024;

impl Knob {
    pub fn named(name: &str) -> Option<Knob> {
        Knob::ALL.iter().copied().find(|knob| knob.spec().name == name)
    }

    pub fn is_switch(self) -> bool {
        matches!(self.spec().kind, Kind::Switch { .. })
    }

    /// Each switch that the `switch` relation sets, with its value.
    pub fn switched() -> impl Iterator<Item = (Knob, &'static str)> {
        Knob::ALL
            .iter()
            .filter_map(|knob| if let Draw::Switched(value) = knob.spec().draw { Some((*knob, value)) } else { None })
    }

    /// Whether it says which devices exist, rather than how they are used.
    pub fn presents_devices(self) -> bool {
        matches!(self, Knob::CudaDevices | Knob::VulkanDevices)
    }

    /// Whether it only turns a fast path off, so that a fault which goes away with it lies in that path.
    pub fn is_cure(self) -> bool {
        self == Knob::NoRepack || (self.is_switch() && !self.presents_devices() && self != Knob::CpuVariant)
    }

    pub fn has_named_values(self) -> bool {
        matches!(self.spec().kind, Kind::Choice(_) | Kind::Toggle { .. })
    }

    /// The flag or variable that people know it by.
    pub fn spelling(self) -> &'static str {
        self.spec().flags.first().unwrap_or(&self.spec().name)
    }

    /// `None` means that leaving the knob unset is simplest.
    pub fn simplest(self) -> Option<&'static str> {
        self.spec().simplest.or(self.spec().default)
    }

    /// Checks a value, and returns its one canonical spelling.
    pub fn canonical(self, value: &str) -> Result<String, String> {
        let refuse = |wanted: String| Err(format!("{} takes {wanted}, not {value:?}", self.spelling()));
        match self.spec().kind {
            _ if value.len() > MAX_VALUE_BYTES => Err(format!("{} takes at most 16 kB", self.spelling())),
            Kind::Count { min, max } => match value.parse::<u32>() {
                Ok(number) if (min..=max).contains(&number) => Ok(number.to_string()),
                _ => refuse(format!("a whole number from {min} to {max}")),
            },
            Kind::Choice(choices) if !choices.contains(&value) => refuse(format!("one of {}", choices.join(", "))),
            Kind::Toggle { .. } if value != "on" && value != "off" => refuse("on or off".into()),
            Kind::Number if !value.parse::<f32>().is_ok_and(f32::is_finite) => refuse("a number".into()),
            Kind::List { .. } if value.split(',').any(str::is_empty) || value.contains(char::is_control) => {
                refuse("a comma-separated list".into())
            }
            // Stored files may set switches, so none can hold a path.
            _ if self == Knob::CpuVariant && value.starts_with(|c: char| c.is_ascii_alphanumeric()) => {
                let is_in_name = |c: char| c.is_ascii_alphanumeric() || "._".contains(c);
                if value.chars().all(is_in_name) {
                    Ok(value.to_owned())
                } else {
                    refuse("the name of a variant".into())
                }
            }
            Kind::Switch { .. }
                if value.is_empty() || !value.chars().all(|c| c.is_ascii_alphanumeric() || c == ',') =>
            {
                refuse("letters, digits and commas".into())
            }
            _ => Ok(value.to_owned()),
        }
    }
}

impl Serialize for Knob {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.spec().name)
    }
}

impl<'de> Deserialize<'de> for Knob {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let name = String::deserialize(deserializer)?;
        Knob::named(&name).ok_or_else(|| serde::de::Error::custom(format!("unknown knob {name:?}")))
    }
}
