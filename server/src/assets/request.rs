//! Checks the URIs and the qualifiers of a request to fetch or push an asset.

use headroom_proto::{DigestFunction, Instance, Invalid, asset::Qualifier, invalid, quoted};

use super::{
    associations::{Kind, Name},
    checksum::Checksum,
};

const MAX_URIS: usize = 32;
const MAX_QUALIFIERS: usize = 64;
const MAX_TEXT_BYTES: usize = 8192;
const CHECKSUM: &str = "checksum.sri";

/// A request for a blob or a directory, which is known by any of several URIs.
#[derive(Clone)]
pub struct AssetRequest {
    pub instance: Instance,
    pub(super) function: DigestFunction,
    pub(super) uris: Vec<String>,
    /// These qualifiers say which content is meant. They are in the order of their names.
    pub(super) qualifiers: Vec<Qualifier>,
    pub(super) checksum: Option<Checksum>,
    /// The client wants headers of its own sent to the site. The server never sends them, since they may be credentials.
    pub(super) has_headers: bool,
}

impl AssetRequest {
    pub fn parse(
        instance: Instance,
        function: i32,
        uris: Vec<String>,
        mut qualifiers: Vec<Qualifier>,
    ) -> Result<Self, Invalid> {
        let has_long_text = uris
            .iter()
            .chain(qualifiers.iter().flat_map(|qualifier| [&qualifier.name, &qualifier.value]))
            .any(|text| text.len() > MAX_TEXT_BYTES);
        if !(1..=MAX_URIS).contains(&uris.len()) || qualifiers.len() > MAX_QUALIFIERS || has_long_text {
            return Err(invalid!(
                "a request needs 1 to {MAX_URIS} URIs and at most {MAX_QUALIFIERS} qualifiers, each within {MAX_TEXT_BYTES} bytes"
            ));
        }
        let has_headers =
            qualifiers.extract_if(.., |qualifier| qualifier.name.starts_with("http_header")).count() > 0;
        // Bazel's qualifiers concern its own repository cache and its credentials.
        qualifiers.retain(|qualifier| !qualifier.name.starts_with("bazel."));
        qualifiers.sort_by(|a, b| a.name.cmp(&b.name));
        if let Some(pair) = qualifiers.windows(2).find(|pair| pair[0].name == pair[1].name) {
            return Err(invalid!("the qualifier {} is given twice", quoted(&pair[0].name)));
        }
        let checksum = qualifiers
            .iter()
            .find(|qualifier| qualifier.name == CHECKSUM)
            .map(|found| found.value.parse())
            .transpose()?;
        Ok(Self {
            instance,
            function: DigestFunction::from_wire(function)?,
            uris,
            qualifiers,
            checksum,
            has_headers,
        })
    }

    pub(super) fn names(&self, kind: Kind) -> impl Iterator<Item = Name<'_>> {
        self.uris.iter().map(move |uri| Name {
            kind,
            function: self.function,
            uri,
            qualifiers: &self.qualifiers,
        })
    }

    /// Fails if a qualifier asks for something that a plain download does not give.
    pub(super) fn check_is_download(&self) -> Result<(), Invalid> {
        match self.qualifiers.iter().find(|qualifier| qualifier.name != CHECKSUM) {
            Some(other) => Err(invalid!(
                "nothing has been pushed with the qualifier {}, and a download cannot honour it",
                quoted(&other.name)
            )),
            None => Ok(()),
        }
    }
}
