//! `berth skills`: uploads and lists skills. A folder is zipped here, and links in it are refused.

use std::{
    fs::{self, File},
    io::{self, Cursor, Write},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use berth_api::v1::{ListSkillsRequest, UploadSkillRequest};
use zip::{ZipWriter, write::SimpleFileOptions};

use crate::{
    client::{Client, Connection, pages},
    input, view,
};

/// The largest zip that fits in one request.
const MAX_ZIP_MIB: u64 = 15;
/// The most that the server unpacks. Checked here too, so that a wrong folder is not read to its
/// end.
const MAX_FOLDER_MIB: u64 = 32;

#[derive(clap::Args)]
pub struct Skills {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    connection: Connection,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Upload skills, each as a new version if any of its files changed
    Add {
        /// A folder with a SKILL.md, or a zip of one
        #[arg(required = true)]
        paths: Vec<PathBuf>,
    },
    /// List the latest version of each
    List {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
}

impl Skills {
    pub async fn run(self) -> Result<()> {
        let client = self.connection.open()?;
        match self.action {
            Action::Add { paths } => {
                for path in paths {
                    let added = add(&client, &path).await;
                    view::print(&added.with_context(|| format!("cannot add {}", path.display()))?)?;
                }
                Ok(())
            }
            Action::List { json } => {
                let skills = pages(usize::MAX, async |page_token| {
                    let request =
                        ListSkillsRequest { page_token, page_size: 0, ..Default::default() };
                    let list = async || client.skills().list_skills(request.clone()).await;
                    client.call(list).await.map(|page| (page.skills, page.next_page_token))
                });
                view::print_list(&skills.await?, json, ["SKILL", "VERSION", "DESCRIPTION"], |it| {
                    [it.skill_id.clone(), it.version.to_string(), it.description.clone()]
                })
            }
        }
    }
}

async fn add(client: &Client, path: &Path) -> Result<String> {
    ensure!(!path.ends_with("SKILL.md"), "name the skill's folder, not this file");
    let archive = match path.is_dir() {
        true => input::bytes(&zip_folder(path)?[..], MAX_ZIP_MIB)?,
        false => input::bytes(File::open(path)?, MAX_ZIP_MIB)?,
    };
    let request = UploadSkillRequest { archive: archive.into(), ..Default::default() };
    let upload = client.call(async || client.skills().upload_skill(request.clone()).await);
    let skill = upload.await?.skill.unwrap_or_default();
    Ok(format!("skill {} is at version {}", skill.skill_id, skill.version))
}

/// The zip has the folder itself, since its name is the skill's if `SKILL.md` gives none.
fn zip_folder(folder: &Path) -> Result<Vec<u8>> {
    let folder = folder.canonicalize()?;
    let parent = folder.parent().unwrap_or(&folder).to_owned();
    let mut zip = ZipWriter::new(Cursor::new(Vec::new()));
    let mut unread = vec![folder];
    let mut total = 0;
    while let Some(path) = unread.pop() {
        let name = path.strip_prefix(&parent)?;
        let name = name.to_str().with_context(|| format!("the name {name:?} is not UTF-8"))?;
        let unreadable = || format!("cannot read {name}");
        let metadata = path.symlink_metadata().with_context(unreadable)?;
        if metadata.is_dir() {
            let entries = fs::read_dir(&path).and_then(Iterator::collect::<io::Result<Vec<_>>>);
            let entries = entries.with_context(unreadable)?.into_iter();
            unread.extend(entries.filter(|it| it.file_name() != ".git").map(|it| it.path()));
            continue;
        }
        // Following a link in someone else's skill could upload any file of the user's.
        ensure!(metadata.is_file(), "{name} is a link or a special file; put a copy in its place");
        total += metadata.len();
        ensure!(total <= MAX_FOLDER_MIB << 20, "it is over the limit of {MAX_FOLDER_MIB} MiB");
        let mode = metadata.permissions().mode();
        zip.start_file(name, SimpleFileOptions::default().unix_permissions(mode))?;
        zip.write_all(&fs::read(&path).with_context(unreadable)?)?;
    }
    Ok(zip.finish()?.into_inner())
}
