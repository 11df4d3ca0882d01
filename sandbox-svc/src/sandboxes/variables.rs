//! Gives a sandbox new variables, new secrets or another broker.
//!
//! The service passes secrets to the guest and keeps no copy, on disk or in memory. So a new boot
//! can never start with old values: it waits until a caller sends the current ones.

use std::collections::BTreeMap;
use std::sync::Arc;

use berth_api::sandbox::v1::Broker;

use super::error::Result;
use super::{Sandbox, Sandboxes};
use crate::link::{Link, Secrets, Settings};

pub type Variables = BTreeMap<String, String>;

/// Each field that is set replaces what the sandbox has.
#[derive(Default, PartialEq)]
pub struct Changes {
    pub variables: Option<Variables>,
    pub secrets: Option<Variables>,
    pub broker: Option<Option<Broker>>,
}

impl Sandboxes {
    /// This takes no lock, so a snapshot does not delay it.
    pub(super) async fn apply(
        &self,
        sandbox: &Arc<Sandbox>,
        link: &Link,
        changes: Changes,
    ) -> Result<()> {
        // A guest that 0.1.0 started has its secrets among its variables, and keeps both until its
        // boot ends.
        if !link.takes_secrets() || changes == Changes::default() {
            return Ok(());
        }
        let Changes { variables, secrets, broker } = changes;
        let needs_secrets = secrets.as_ref().map(|secrets| !secrets.is_empty());
        sandbox
            .update(move |record| {
                if let Some(variables) = variables {
                    record.spec.variables = variables;
                }
                if let Some(broker) = broker {
                    record.spec.broker = broker;
                }
                record.needs_secrets = needs_secrets.unwrap_or(record.needs_secrets);
                Ok(())
            })
            .await?;
        let record = sandbox.record();
        let settings = Settings {
            secrets: secrets.map(|env| Secrets { env }),
            needs_secrets: record.needs_secrets,
            ..self.parts.launcher.settings(&record.spec)
        };
        Ok(link.configure(settings).await?)
    }
}
