//! The vault keys, which encrypt secrets at rest. The first key encrypts and any of them decrypts,
//! so a key is rotated by putting the new one first.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, anyhow};
use base64::prelude::{BASE64_STANDARD, Engine};
use ring::aead::{AES_256_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use ring::rand::{SystemRandom, generate};

use super::masking_key::MaskingKeys;
use super::{Error, grants};
use crate::store::{Label, Sealed, Store, Vaults};

const RESEAL_BATCH: usize = 100;

pub struct Keyring {
    keys: VaultKeys,
    masking: Arc<MaskingKeys>,
}

pub(super) struct VaultKeys(Vec<Key>);

struct Key {
    id: String,
    cipher: LessSafeKey,
}

impl Keyring {
    /// Loads the keys given as `--vault-key`. With none, a SQLite database uses a key file beside
    /// it.
    pub async fn load(flag: &[String], store: &Store) -> anyhow::Result<Self> {
        let mut keys = VaultKeys::parse(flag).context("cannot use --vault-key")?;
        if keys.0.is_empty()
            && let Some(database) = store.database().sqlite_path()
        {
            let file = database.with_added_extension("vault-key");
            keys = read_or_create(&file)
                .and_then(|key| VaultKeys::parse(&[key]))
                .with_context(|| format!("cannot use the vault key in {}", file.display()))?;
        }
        keys.reseal(store.vaults()).await?;
        grants::reseal(&keys, &store.vaults().grants()).await?;
        let masking = Arc::new(MaskingKeys::load(&keys, store.masking_keys()).await?);
        Ok(Self { keys, masking })
    }

    pub fn seal(&self, label: Label, value: &str) -> Result<Sealed, Error> {
        self.keys.seal(label, value)
    }

    pub fn open(&self, sealed: &Sealed) -> Result<String, Error> {
        self.keys.open(sealed)
    }

    pub fn masking(&self) -> Arc<MaskingKeys> {
        self.masking.clone()
    }
}

impl VaultKeys {
    fn parse(keys: &[String]) -> anyhow::Result<Self> {
        let parse = |text: &str| {
            let bytes = BASE64_STANDARD.decode(text).ok()?;
            let cipher = LessSafeKey::new(UnboundKey::new(&AES_256_GCM, &bytes).ok()?);
            Some(Key { id: blake3::hash(&bytes).to_hex()[..16].into(), cipher })
        };
        let keys = keys.iter().map(|key| key.trim()).filter(|key| !key.is_empty());
        let keys = keys.map(parse).collect::<Option<_>>();
        keys.map(Self)
            .context("a key is 32 bytes in base64; make one with `openssl rand -base64 32`")
    }

    pub fn seal(&self, label: Label, value: &str) -> Result<Sealed, Error> {
        let key = self.0.first().ok_or(Error::NoKey)?;
        let (nonce, mut data) = (random::<NONCE_LEN>(), value.as_bytes().to_vec());
        key.cipher
            .seal_in_place_append_tag(
                Nonce::assume_unique_for_key(nonce),
                binding(&label),
                &mut data,
            )
            .expect("a value is far below the cipher's limit");
        Ok(Sealed { label, key_id: key.id.clone(), bytes: [&nonce[..], &data].concat() })
    }

    pub fn open(&self, Sealed { label, key_id, bytes }: &Sealed) -> Result<String, Error> {
        let open = || {
            let key = self.0.iter().find(|key| key.id == *key_id)?;
            let (nonce, data) = bytes.split_first_chunk()?;
            let (nonce, mut data) = (Nonce::assume_unique_for_key(*nonce), data.to_vec());
            let value = key.cipher.open_in_place(nonce, binding(label), &mut data).ok()?;
            String::from_utf8(value.to_vec()).ok()
        };
        open().ok_or_else(|| Error::Unreadable {
            vault: label.vault.clone(),
            name: label.name.clone(),
        })
    }

    /// The id of the key that encrypts, or empty if there is none.
    pub fn first_id(&self) -> &str {
        self.0.first().map_or("", |key| &key.id)
    }

    /// Re-encrypts every secret with the first key, so that the other keys can be dropped.
    async fn reseal(&self, vaults: &Vaults) -> anyhow::Result<()> {
        let stale = vaults.sealed_without(self.first_id()).await?;
        let renew = |old: &Sealed| {
            Some((old.clone(), self.seal(old.label.clone(), &self.open(old).ok()?).ok()?))
        };
        let changes = Vec::from_iter(stale.iter().filter_map(renew));
        for batch in changes.chunks(RESEAL_BATCH) {
            vaults.reseal(batch.to_vec()).await?;
        }
        if !changes.is_empty() {
            tracing::info!(count = changes.len(), "moved secrets to the first vault key");
        }
        if changes.len() < stale.len() {
            let count = stale.len() - changes.len();
            tracing::warn!(count, "no vault key opens some secrets; add theirs to --vault-key");
        }
        Ok(())
    }
}

/// Associated data that lets a value decrypt only in its own row. Only a host can contain a `/`,
/// and none a space.
fn binding(label: &Label) -> Aad<String> {
    let Label { tenant, vault, name, variable, repository_host, hosts, .. } = label;
    let row = format!("{tenant}/{vault}/{name}/{variable}/{repository_host}");
    Aad::from(hosts.iter().fold(row, |row, host| format!("{row} {host}")))
}

/// The caller holds the database's lock, so nobody else is creating it.
fn read_or_create(path: &Path) -> anyhow::Result<String> {
    if !path.try_exists()? {
        let temporary = path.with_added_extension("new");
        let mut file =
            File::options().write(true).create(true).truncate(true).mode(0o600).open(&temporary)?;
        writeln!(file, "{}", BASE64_STANDARD.encode(random::<32>()))?;
        file.sync_all()?;
        fs::rename(temporary, path)?;
        File::open(path.parent().ok_or_else(|| anyhow!("it is in no folder"))?)?.sync_all()?;
    }
    Ok(fs::read_to_string(path)?)
}

pub(super) fn random<const N: usize>() -> [u8; N] {
    generate(&SystemRandom::new()).expect("the system gives random bytes").expose()
}

#[cfg(test)]
mod tests {
    use berth_machine::Time;

    use super::*;

    fn keyring(seeds: &[u8]) -> VaultKeys {
        let keys = seeds.iter().map(|seed| BASE64_STANDARD.encode([*seed; 32]));
        VaultKeys::parse(&Vec::from_iter(keys)).unwrap()
    }

    #[test]
    fn a_value_opens_only_with_its_key_and_in_its_own_row() {
        let (vault, name) = ("v".into(), "N".into());
        let label = Label {
            tenant: "t".into(),
            vault,
            name,
            variable: false,
            repository_host: String::new(),
            hosts: Vec::new(),
            update_time: Time(1),
        };
        let sealed = keyring(&[1]).seal(label.clone(), "the value").unwrap();
        assert_ne!(keyring(&[1]).seal(label, "the value").unwrap(), sealed);
        assert_eq!(keyring(&[2, 1]).open(&sealed).unwrap(), "the value");
        assert!(keyring(&[2]).open(&sealed).is_err());
        let changes: [fn(&mut Sealed); 7] = [
            |it| it.label.tenant = "u".into(),
            |it| it.label.vault = "w".into(),
            |it| it.label.name = "M".into(),
            |it| it.label.variable = true,
            |it| it.label.hosts.push("a.test".into()),
            |it| it.bytes[NONCE_LEN] ^= 1,
            |it| it.bytes.truncate(3),
        ];
        for change in changes {
            let mut changed = sealed.clone();
            change(&mut changed);
            assert!(keyring(&[1]).open(&changed).is_err(), "{changed:?}");
        }
    }
}
