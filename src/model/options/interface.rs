//! Chooses the spelling of the options that a message names, as it leaves the crate.

use super::Options;
use crate::base::{error::Result, message::Interface};

impl Options {
    /// The interface that these options came from.
    pub(crate) fn interface(&self) -> Interface {
        if self.flags { Interface::Command } else { Interface::Library }
    }

    /// Spells an error for the caller. Every public function must pass its errors through here.
    pub(crate) fn spelled<T>(&self, result: Result<T>) -> Result<T> {
        result.map_err(|error| error.spelled(self.interface()))
    }
}
