//! Encrypts and decrypts the tokens of OAuth grants.
//!
//! A grant is not one of a session's [`Secrets`](super::Secrets), so nothing that names a secret
//! can send it to a sandbox, a hook or another server.

use base64::prelude::{BASE64_STANDARD, Engine};
use berth_api::v1::GrantCredentials;
use berth_machine::Time;
use prost::Message;

use super::keyring::VaultKeys;
use super::{Error, Keyring};
use crate::ids;
use crate::store::{self, GrantKey, Grants, Label, Sealed, SealedTokens, StoredGrant};

impl Keyring {
    /// Gives the tokens a new version.
    pub fn seal_grant(
        &self,
        key: &GrantKey,
        credentials: &GrantCredentials,
        issue_time: Time,
    ) -> Result<SealedTokens, Error> {
        let text = BASE64_STANDARD.encode(credentials.encode_to_vec());
        let Sealed { key_id, bytes, .. } = self.seal(label(key), &text)?;
        Ok(SealedTokens { version: ids::generate(), issue_time, key_id, bytes })
    }

    /// `None` if no key opens it.
    pub fn open_grant(&self, grant: &StoredGrant) -> Option<GrantCredentials> {
        let text = self.open(&sealed(grant)).ok()?;
        GrantCredentials::decode(&*BASE64_STANDARD.decode(text).ok()?).ok()
    }
}

/// Re-encrypts every grant with the first key, so that the other keys can be dropped.
pub(super) async fn reseal(keys: &VaultKeys, grants: &Grants) -> store::Result<()> {
    let mut unreadable = 0_usize;
    for grant in grants.sealed_without(keys.first_id()).await? {
        match keys.open(&sealed(&grant)).and_then(|text| keys.seal(label(&grant.key), &text)) {
            Ok(Sealed { key_id, bytes, .. }) => {
                grants.reseal(&grant.key, &SealedTokens { key_id, bytes, ..grant.tokens }).await?;
            }
            Err(_) => unreadable += 1,
        }
    }
    if unreadable > 0 {
        tracing::warn!(
            count = unreadable,
            "no vault key opens some OAuth grants; add theirs to --vault-key"
        );
    }
    Ok(())
}

fn sealed(StoredGrant { key, tokens, .. }: &StoredGrant) -> Sealed {
    Sealed { label: label(key), key_id: tokens.key_id.clone(), bytes: tokens.bytes.clone() }
}

/// Binds the tokens to their vault and server. No secret has this label, since no secret's name
/// contains a `:`.
fn label(key: &GrantKey) -> Label {
    Label {
        tenant: key.tenant.clone(),
        vault: key.vault.clone(),
        name: format!("grant:{}", hex::encode(&key.server_url)),
        variable: false,
        repository_host: String::new(),
        hosts: Vec::new(),
        update_time: Time(0),
    }
}
