//! Finds the images in a file of `docker save`, or in an OCI layout. Everything here blocks.

use std::{
    collections::HashMap,
    fs::File,
    io::{Read, Seek, SeekFrom},
    path::{Component, Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use headroom_proto::{DigestFunction, v1};
use serde_json::Value;

const MAX_JSON_BYTES: u64 = 4 << 20;
const MAX_ENTRIES: usize = 100_000;
const MAX_MANIFESTS: usize = 256;
/// An OCI layout names an image in one of these annotations. The second may hold only a tag.
const NAME_ANNOTATIONS: [&str; 2] = ["io.containerd.image.name", "org.opencontainers.image.ref.name"];
/// A layer that is compressed with gzip or zstd starts with one of these.
const COMPRESSED_PREFIXES: [&[u8]; 2] = [b"\x1f\x8b", b"\x28\xb5\x2f\xfd"];
/// crane gives this tag to an image that it has pulled by its digest.
const CRANE_DIGEST_TAG: &str = ":i-was-a-digest";

/// The place of one member of an image's file: in a file of its own, or within a tar file.
#[derive(Clone)]
pub struct Part {
    pub path: PathBuf,
    pub offset: u64,
    pub size: u64,
}

impl Part {
    fn reader(&self) -> Result<impl Read> {
        let mut file = File::open(&self.path)?;
        file.seek(SeekFrom::Start(self.offset))?;
        Ok(file.take(self.size))
    }
}

/// A file or a directory that holds images.
pub enum ImageFile {
    Directory(PathBuf),
    Tar(HashMap<PathBuf, Part>),
}

/// What a file says of one image: its name if it has one, and the members that hold its config and its layers.
struct Listing {
    name: Option<String>,
    /// These are the members of the manifests that lead to the image. A file of `docker save` tells of none.
    manifests: Vec<String>,
    config: String,
    layers: Vec<String>,
}

impl ImageFile {
    pub fn open(path: &Path) -> Result<Self> {
        if path.is_dir() {
            return Ok(Self::Directory(path.into()));
        }
        ensure!(path.metadata()?.is_file(), "it is not a regular file. Save the image to one first");
        let (mut archive, mut parts, mut links) =
            (tar::Archive::new(File::open(path)?), HashMap::new(), Vec::new());
        for entry in archive.entries_with_seek()?.take(MAX_ENTRIES) {
            let entry = entry
                .ok()
                .context("it is not a tar file, or is cut short. If it is compressed, decompress it first")?;
            let name = normalized(&entry.path()?);
            // Docker saves a layer that appears twice as a link to the first.
            if let Some(target) = entry.link_name()? {
                links.push((normalized(&name.with_file_name(&*target)), name));
            } else {
                parts.insert(
                    name,
                    Part { path: path.into(), offset: entry.raw_file_position(), size: entry.size() },
                );
            }
        }
        for (target, name) in links {
            parts.extend(parts.get(&target).cloned().map(|part| (name, part)));
        }
        Ok(Self::Tar(parts))
    }

    /// Describes the file's image for each architecture, with the places of its layers. `name` replaces the name in the
    /// file.
    pub fn images(&self, name: Option<&str>) -> Result<Vec<(v1::Image, Vec<Part>)>> {
        let listings =
            if self.part("manifest.json").is_ok() { self.docker_listings()? } else { self.oci_listings()? };
        let (mut images, mut seen) = (Vec::new(), HashMap::<_, (String, Value)>::new());
        for listing in listings {
            let config = self.json(&listing.config)?;
            // An index may also list images for other systems, and attestations.
            if !["", "linux"].contains(&config["os"].as_str().unwrap_or_default()) {
                continue;
            }
            let name =
                name.map(String::from).or(listing.name).context("it has no name. Give one after the file")?;
            let arch = config["architecture"].as_str().filter(|arch| !arch.is_empty()).unwrap_or("amd64");
            // Of the variants of one architecture, such as ARM v6 and v7, the first is taken.
            let (key, variant) = ((name.clone(), arch.to_owned()), &config["variant"]);
            if let Some((first_config, first_variant)) = seen.get(&key) {
                ensure!(
                    *first_config == listing.config || first_variant != variant,
                    "it has several images for {arch}. Save only one"
                );
                continue;
            }
            seen.insert(key, (listing.config.clone(), variant.clone()));
            if let Some((_, digest)) = name.trim().split_once('@') {
                let is_named =
                    listing.manifests.is_empty() || listing.manifests.contains(&blob_member(digest));
                ensure!(is_named, "its image does not have the digest {digest}. Import it under its own");
            }
            for member in listing.manifests.iter().chain([&listing.config]) {
                self.describe(member)?;
            }
            let layers = listing.layers.iter().map(|layer| self.part(layer)).collect::<Result<Vec<_>>>()?;
            let described = (listing.layers.iter().enumerate()).map(|(index, layer)| {
                self.describe_layer(layer, config["rootfs"]["diff_ids"][index].as_str())
            });
            let image = v1::Image {
                name,
                arch: arch.into(),
                layers: described.collect::<Result<_>>()?,
                environment: strings(&config["config"]["Env"]),
                ..Default::default()
            };
            images.push((image, layers));
        }
        ensure!(!images.is_empty(), "it has no image for Linux");
        Ok(images)
    }

    fn docker_listings(&self) -> Result<Vec<Listing>> {
        let mut listings = Vec::new();
        for entry in items(&self.json("manifest.json")?) {
            let tags = strings(&entry["RepoTags"]).into_iter().filter(|tag| !tag.ends_with(CRANE_DIGEST_TAG));
            let mut names: Vec<_> = tags.map(Some).collect();
            names.extend(names.is_empty().then_some(None));
            listings.extend(names.into_iter().map(|name| Listing {
                name,
                manifests: Vec::new(),
                config: entry["Config"].as_str().unwrap_or_default().into(),
                layers: strings(&entry["Layers"]),
            }));
            ensure!(listings.len() <= MAX_MANIFESTS, "it has over {MAX_MANIFESTS} images. Save only one");
        }
        Ok(listings)
    }

    fn oci_listings(&self) -> Result<Vec<Listing>> {
        ensure!(
            self.part("index.json").is_ok(),
            "it has no manifest.json or index.json. Write it with `docker save`"
        );
        let member = |descriptor: &Value| blob_member(descriptor["digest"].as_str().unwrap_or_default());
        let (mut listings, mut pending) = (Vec::new(), vec![("index.json".to_owned(), None, Vec::new())]);
        for _ in 0..MAX_MANIFESTS {
            let Some((manifest, name, mut manifests)) = pending.pop() else { return Ok(listings) };
            // A layout may hold only some of the platforms that its index lists.
            if self.part(&manifest).is_err() {
                continue;
            }
            manifests.push(manifest.clone());
            let manifest = self.json(&manifest)?;
            for child in items(&manifest["manifests"]).rev() {
                let own = NAME_ANNOTATIONS.iter().find_map(|key| child["annotations"][key].as_str());
                let own = own.filter(|name| name.contains(['/', ':'])).map(String::from);
                pending.push((member(child), name.clone().or(own), manifests.clone()));
            }
            if manifest["config"].is_object() {
                let layers = items(&manifest["layers"]).map(member).collect();
                listings.push(Listing { name, manifests, config: member(&manifest["config"]), layers });
            }
        }
        bail!("it has over {MAX_MANIFESTS} manifests. Save only one image")
    }

    /// Hashes the member `name`. Fails if the member is named by another hash.
    fn describe(&self, name: &str) -> Result<v1::Layer> {
        let layer = v1::Layer::from(DigestFunction::Sha256.hasher().read_all(self.part(name)?.reader()?)?);
        let stated =
            name.rsplit(['/', ':']).next().and_then(|last| last.split('.').next()).unwrap_or_default();
        // Older versions of Docker name a layer by an id, in a directory of that name.
        ensure!(
            stated.len() != 64 || stated == layer.sha256,
            "its member {name} is damaged. Save the image again"
        );
        Ok(layer)
    }

    /// Hashes the layer `name`. Fails if it is not compressed, and differs from the `diff_id` in the image's config.
    fn describe_layer(&self, name: &str, diff_id: Option<&str>) -> Result<v1::Layer> {
        let (layer, mut start) = (self.describe(name)?, Vec::new());
        self.part(name)?.reader()?.take(4).read_to_end(&mut start)?;
        ensure!(
            COMPRESSED_PREFIXES.iter().any(|prefix| start.starts_with(prefix))
                || diff_id.is_none_or(|id| id.strip_prefix("sha256:") == Some(&layer.sha256)),
            "its layer {name} is damaged, or is compressed with neither gzip nor zstd. Save the image again"
        );
        Ok(layer)
    }

    fn json(&self, name: &str) -> Result<Value> {
        let mut text = Vec::new();
        self.part(name)?.reader()?.take(MAX_JSON_BYTES).read_to_end(&mut text)?;
        serde_json::from_slice(&text).with_context(|| format!("its member {name} is damaged"))
    }

    fn part(&self, name: &str) -> Result<Part> {
        let member = normalized(Path::new(name));
        let part = match self {
            Self::Tar(parts) => parts.get(&member).cloned(),
            Self::Directory(dir) => {
                let path = dir.join(member);
                path.metadata().ok().map(|found| Part { path, offset: 0, size: found.len() })
            }
        };
        part.with_context(|| format!("it lacks its member {name}. Save the image again"))
    }
}

/// Returns the member of an OCI layout that holds the blob `digest`.
fn blob_member(digest: &str) -> String {
    format!("blobs/{}", digest.replace(':', "/"))
}

/// Resolves the name of a member lexically. The result never leads out of the file.
fn normalized(name: &Path) -> PathBuf {
    let mut path = PathBuf::new();
    for part in name.components() {
        match part {
            Component::Normal(part) => path.push(part),
            Component::ParentDir => _ = path.pop(),
            _ => {}
        }
    }
    path
}

fn items(list: &Value) -> impl DoubleEndedIterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn strings(list: &Value) -> Vec<String> {
    items(list).filter_map(Value::as_str).map(String::from).collect()
}
