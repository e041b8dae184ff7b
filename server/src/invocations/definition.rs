//! Reads what an action is made of from the store.

use std::collections::BTreeMap;

use headroom_proto::{
    Digest, DigestFunction, Instance,
    command::Command,
    directory::{self, Entries},
    entries, limits, reapi, v1,
};
use headroom_store::{Store, StoreError};
use headroom_support::blocking;
use prost::Message;

/// An Action message with its Command, and the digest of its input root.
pub struct ActionDefinition {
    pub action: reapi::Action,
    pub command: Command,
    pub input_root: Digest,
}

impl ActionDefinition {
    /// Reads the Action with this `digest`, and its Command.
    pub async fn read(store: &Store, instance: &Instance, digest: Digest) -> Result<Self, StoreError> {
        let read = |digest, what| store.read_message(instance, digest, limits::MAX_MESSAGE_BYTES, what);
        let encoded = read(digest, "the Action").await?;
        entries::check("Action", &encoded)?;
        let action = reapi::Action::decode(encoded.as_slice())?;
        let command = digest.function.parse(action.command_digest.as_ref(), "command_digest")?;
        let input_root = digest.function.parse(action.input_root_digest.as_ref(), "input_root_digest")?;
        Ok(Self { action, command: Command::parse(&read(command, "the Command").await?)?, input_root })
    }

    /// Reads the action that `record` describes. Returns `None` if the store no longer has it.
    pub async fn of(store: &Store, record: &v1::ActionRecord) -> Option<Self> {
        let digest = DigestFunction::from_wire(record.digest_function).ok()?.parse_text(&record.digest)?;
        Self::read(store, &record.instance.parse().ok()?, digest).await.ok()
    }

    /// Returns the platform properties of the Action, or else those of the Command. The values of a repeated name are
    /// joined.
    pub fn properties(&self) -> BTreeMap<String, String> {
        let own = self.action.platform.as_ref().filter(|platform| !platform.properties.is_empty());
        let mut all = BTreeMap::<_, String>::new();
        for property in
            own.or(self.command.platform.as_ref()).iter().flat_map(|platform| &platform.properties)
        {
            let value = all.entry(property.name.clone()).or_default();
            value.extend([if value.is_empty() { "" } else { ", " }, &property.value]);
        }
        all
    }

    /// Returns the other fields that affect the action's digest, by name.
    pub(super) fn settings(&self) -> BTreeMap<String, String> {
        let timeout = self.action.timeout.map(|timeout| format!("{}s", timeout.seconds));
        let all = [
            ("timeout", timeout.unwrap_or_default()),
            ("salt", self.action.salt.escape_ascii().to_string()),
            ("do_not_cache", self.action.do_not_cache.to_string()),
            ("working directory", self.command.working_directory.clone()),
            ("digest function", format!("{:?}", self.input_root.function)),
        ];
        all.into_iter()
            .filter(|(_, value)| !value.is_empty())
            .map(|(name, value)| (name.into(), value))
            .collect()
    }
}

/// Reads the entries of a Directory message. Returns `None` if the store lacks it, or it is invalid.
pub async fn read_directory(store: &Store, instance: &Instance, digest: Digest) -> Option<Entries> {
    let encoded =
        store.read_message(instance, digest, limits::MAX_MESSAGE_BYTES, "the Directory").await.ok()?;
    blocking(move || directory::parse(digest.function, &encoded).ok()).await.ok()?
}
