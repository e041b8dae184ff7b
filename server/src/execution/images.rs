//! Gives an action the container image that it names, and checks that a result was made in the image that the name
//! stands for now.

use headroom_proto::{
    PoolName,
    platform::{ImageRequest, Requirements},
    reapi,
};
use headroom_store::Origin;

use super::{ExecutionService, action::ActionImage};
use crate::images::ImageError;

/// Makes `error` a sentence about the action `label`, which asks for the image `name`.
fn explain(error: ImageError, label: &str, name: &str) -> ImageError {
    let sentence = |why| format!("{label} asks for the image {name}, but {why}");
    match error {
        ImageError::Refused(why) => ImageError::Refused(sentence(why)),
        ImageError::Unreachable(why) => ImageError::Unreachable(sentence(why)),
    }
}

impl ExecutionService {
    /// Fails if the action `label`, which has the other requirements `wanted`, could not have `image` in any pool.
    pub(super) fn check_image(
        &self,
        image: &ImageRequest,
        wanted: &Requirements,
        label: &str,
    ) -> Result<(), ImageError> {
        let checked = if wanted.input_mounts.is_empty() {
            self.shared.images.check_available(&image.name)
        } else {
            Err(ImageError::Refused("it has an input-mount too, which only actions with no image may".into()))
        };
        checked.map_err(|error| explain(error, label, &image.name))
    }

    /// Gets the image that the action `label` asks for, for the workers of `pool`. This may take as long as a pull.
    pub(super) async fn get_image(
        &self,
        ImageRequest { name, constraints }: ImageRequest,
        pool: &PoolName,
        label: &str,
        invocation: &str,
    ) -> Result<ActionImage, ImageError> {
        let image = self.shared.images.get(&name, &self.arch_of(pool), invocation).await;
        let image = image.map_err(|error| explain(error, label, &name))?;
        let constraints = constraints
            .iter()
            .map(|(name, value)| reapi::platform::Property { name: name.into(), value: value.into() });
        Ok(ActionImage {
            record: image.record.clone(),
            constraints: constraints.collect(),
            _in_use: Some(image),
        })
    }

    /// Returns whether the image that a result from `origin` was made in is the one that the build `invocation` gets.
    pub(super) async fn has_current_image(&self, origin: &Origin, invocation: &str) -> bool {
        let name = Requirements::parse(&origin.properties).ok().and_then(|wanted| wanted.image);
        let (Some(name), Ok(pool)) = (name, origin.pool.parse()) else { return false };
        let digest = self.shared.images.resolve(&name, &self.arch_of(&pool), invocation).await;
        digest.is_ok_and(|digest| digest == origin.image)
    }

    /// Returns the architecture of `pool`. A pool that has had no worker and declares none is taken to be like the
    /// server, and its worker refuses the image if that is wrong.
    fn arch_of(&self, pool: &PoolName) -> String {
        let own = if cfg!(target_arch = "powerpc64") { "ppc64le" } else { std::env::consts::ARCH };
        self.shared.pools.borrow().arch(pool).unwrap_or(own).into()
    }
}
