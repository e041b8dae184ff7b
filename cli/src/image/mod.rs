//! `headroom image` lists, imports or deletes the container images that the farm keeps.

mod file;

use std::{io::SeekFrom, path::PathBuf};

use anyhow::{Context, Result};
use futures::stream;
use headroom_client::connect::Connection;
use headroom_proto::{
    ByteSize,
    limits::PIECE_BYTES,
    v1::{self, images_client::ImagesClient},
};
use headroom_support::{blocking, dirs, text};
use tokio::{
    io::{AsyncReadExt, AsyncSeekExt},
    sync::mpsc,
};

use file::{ImageFile, Part};

use crate::{
    client::Client,
    output::{format_time, print, print_json, table},
    terminal,
};

#[derive(clap::Args)]
pub struct Image {
    #[command(subcommand)]
    action: Option<Action>,
    /// Print JSON
    #[arg(long, global = true)]
    json: bool,
    #[command(flatten)]
    client: Client,
}

#[derive(clap::Subcommand)]
enum Action {
    /// List the images. This is the default
    List,
    /// Add an image from a file. Every user of the farm can then run actions in it
    Import {
        /// What `docker save`, `podman save` or `crane pull` wrote, or an OCI layout as a directory or a tar file
        file: PathBuf,
        /// The name that actions give in container-image [default: the name in the file]
        name: Option<String>,
    },
    /// Delete the images of one name
    Delete { name: String },
}

impl Image {
    pub async fn run(self) -> Result<()> {
        let Self { action, json, client } = self;
        let (images, verb) = match action.unwrap_or(Action::List) {
            Action::List => {
                let list =
                    async |images: &mut ImagesClient<_>| images.list_images(v1::ListImagesRequest {}).await;
                (client.list_service(ImagesClient::new, list).await?, None)
            }
            Action::Import { file, name } => {
                (import(&client, dirs::expand_home(file), name).await?, Some("imported"))
            }
            Action::Delete { name } => {
                let delete = async |images: &mut ImagesClient<_>| {
                    images.delete_image(v1::DeleteImageRequest { name }).await
                };
                (client.list_service(ImagesClient::new, delete).await?, Some("deleted"))
            }
        };
        match verb {
            _ if json => print_json(&images),
            None => print(render(images)),
            Some(verb) => images.iter().try_for_each(|image| {
                print(text::one_line(&format!("{verb} {} for {}", image.name, image.arch)))
            }),
        }
    }
}

fn render(images: Vec<v1::Image>) -> String {
    let rows = images.into_iter().map(|image| {
        [
            format!("{:.19}", image.digest),
            ByteSize(image.size_bytes()).to_string(),
            image.arch,
            if image.is_imported { "imported" } else { "pulled" }.into(),
            format!("{:.10}", format_time(image.used_seconds)),
            image.name,
        ]
    });
    table(["DIGEST", "SIZE", "ARCH", "SOURCE", "USED", "NAME"], rows)
}

/// Imports the image in the file at `path`, for each architecture that the file has.
async fn import(client: &Client, path: PathBuf, name: Option<String>) -> Result<Vec<v1::Image>> {
    let (_spinner, shown) = (terminal::progress("importing", None), path.display().to_string());
    let found = blocking(move || ImageFile::open(&path)?.images(name.as_deref())).await?;
    let mut imported = Vec::new();
    for (image, layers) in found.with_context(|| format!("cannot import {shown}"))? {
        imported.push(send(client, ImagesClient::new(client.connection().await?), image, layers).await?);
    }
    Ok(imported)
}

async fn send(
    client: &Client,
    mut images: ImagesClient<Connection>,
    image: v1::Image,
    layers: Vec<Part>,
) -> Result<v1::Image> {
    let (sender, mut receiver) = mpsc::channel(2);
    let read = async move {
        sender.send(v1::ImportImageRequest { image: Some(image), data: Vec::new() }).await?;
        for Part { path, offset, size } in layers {
            let mut file = tokio::fs::File::open(path).await?;
            file.seek(SeekFrom::Start(offset)).await?;
            let (mut layer, mut data) = (file.take(size), Vec::with_capacity(PIECE_BYTES));
            while layer.read_buf(&mut data).await? > 0 {
                let data = std::mem::replace(&mut data, Vec::with_capacity(PIECE_BYTES));
                sender.send(v1::ImportImageRequest { image: None, data }).await?;
            }
        }
        anyhow::Ok(())
    };
    // If the file cannot be read to its end, the server finds that a layer is cut short.
    let (_, reply) =
        tokio::join!(read, images.import_image(stream::poll_fn(move |context| receiver.poll_recv(context))));
    Ok(reply.map_err(|status| client.status_error(&status))?.into_inner())
}
