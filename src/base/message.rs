//! Messages that name options. The command calls an option `--min-rows`, and Rust and Python call it `min_rows`.
//!
//! An option enters a message as an argument of [`message!`], never as text. The message keeps a spelling for each
//! interface, and the public function that returns it chooses one. No text is searched or rewritten.

use std::fmt::Display;

/// Who reads a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Interface {
    /// The command line, whose options are flags.
    Command,
    /// Rust and Python, whose options are fields and keywords.
    Library,
}

/// An option as a message names it, or plain words that stand in a list of options.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Mention {
    /// An option, by the name of its field.
    Option(&'static str),
    /// An option and one of its values.
    Choice(&'static str, &'static str),
    /// Words that are the same in every interface.
    Words(&'static str),
}

/// Names the option whose field is `name`: `--min-rows` or `` `min_rows` ``.
pub(crate) const fn opt(name: &'static str) -> Mention {
    Mention::Option(name)
}

/// Names an option with a value: `--dates dmy` or `` `dates="dmy"` ``.
pub(crate) const fn choice(name: &'static str, value: &'static str) -> Mention {
    Mention::Choice(name, value)
}

/// A message in the spelling of each interface. It has no `Display`, so that it cannot be printed without choosing one.
#[derive(Clone, Debug, Default)]
pub struct Message([String; 2]);

impl Message {
    pub(crate) fn text(&self, interface: Interface) -> &str {
        &self.0[interface as usize]
    }

    pub(crate) fn text_mut(&mut self, interface: Interface) -> &mut String {
        &mut self.0[interface as usize]
    }

    pub(crate) fn names_an_option(&self) -> bool {
        self.0[0] != self.0[1]
    }

    /// Applies `change` to each spelling.
    pub(crate) fn map(self, change: impl Fn(String) -> String) -> Self {
        Self(self.0.map(change))
    }
}

/// An argument of [`message!`]: a [`Mention`], another [`Message`], or anything that has a `Display`.
pub(crate) trait Spell {
    fn spell(&self, interface: Interface) -> impl Display;
}

impl<T: Display + ?Sized> Spell for T {
    fn spell(&self, _: Interface) -> impl Display {
        self
    }
}

impl Spell for Message {
    fn spell(&self, interface: Interface) -> impl Display {
        self.text(interface)
    }
}

impl Spell for Mention {
    fn spell(&self, interface: Interface) -> impl Display {
        match (*self, interface) {
            (Self::Option(name), Interface::Command) => format!("--{}", name.replace('_', "-")),
            (Self::Option(name), Interface::Library) => format!("`{name}`"),
            (Self::Choice(name, value), Interface::Command) => format!("--{} {value}", name.replace('_', "-")),
            (Self::Choice(name, value), Interface::Library) => format!("`{name}=\"{value}\"`"),
            (Self::Words(words), _) => words.to_owned(),
        }
    }
}

/// Like `format!`, but makes a [`Message`], and its positional arguments may also be options and other messages.
/// They are evaluated once for each interface.
macro_rules! message {
    ($format:literal $(, $argument:expr)* $(,)?) => {{
        use $crate::base::message::{Interface, Message};
        let mut message = Message::default();
        for interface in [Interface::Command, Interface::Library] {
            *message.text_mut(interface) =
                format!($format $(, $crate::base::message::Spell::spell(&$argument, interface))*);
        }
        message
    }};
}
pub(crate) use message;
