//! Tests skills, packs and learning.

mod learning;
mod loading;
mod packs;
mod uploads;

use std::fmt::Debug;
use std::io::{Cursor, Write};

use berth_api::v1::skill_service_client::SkillServiceClient;
use berth_api::v1::*;
use berth_shared::client::Channel;
use berth_tests::Service;
use tonic::{Code, Status};
use zip::ZipWriter;
use zip::write::SimpleFileOptions;

type Files<'a> = &'a [(&'a str, &'a [u8])];

fn client(berth: &Service) -> SkillServiceClient<Channel> {
    SkillServiceClient::new(berth.channel())
}

/// A file whose name ends in `.sh` is executable.
fn zip(files: Files<'_>) -> Vec<u8> {
    let mut writer = ZipWriter::new(Cursor::new(Vec::new()));
    for (path, data) in files {
        let mode = if path.ends_with(".sh") { 0o755 } else { 0o644 };
        writer.start_file(path, SimpleFileOptions::default().unix_permissions(mode)).unwrap();
        writer.write_all(data).unwrap();
    }
    writer.finish().unwrap().into_inner()
}

fn manifest(name: &str, instructions: &str) -> Vec<u8> {
    format!("---\nname: {name}\ndescription: All about {name}\n---\n{instructions}\n").into()
}

async fn upload(berth: &Service, files: Files<'_>) -> Result<Skill, Status> {
    let request = UploadSkillRequest { archive: zip(files).into(), ..Default::default() };
    Ok(client(berth).upload_skill(request).await?.into_inner().skill.unwrap())
}

pub async fn save(berth: &Service, name: &str, instructions: &str) -> Skill {
    upload(berth, &[("SKILL.md", &manifest(name, instructions))]).await.unwrap()
}

async fn get(berth: &Service, name: &str, version: i32) -> Result<GetSkillResponse, Status> {
    let request = GetSkillRequest { skill_id: name.into(), version };
    Ok(client(berth).get_skill(request).await?.into_inner())
}

async fn delete(berth: &Service, name: &str) -> Result<(), Status> {
    client(berth).delete_skill(DeleteSkillRequest { skill_id: name.into() }).await.map(drop)
}

fn latest(names: &[&str]) -> Vec<SkillReference> {
    names.iter().map(|name| SkillReference { skill_id: (*name).into(), version: 0 }).collect()
}

/// The default agent, with no tools.
fn agent(skills: &[&str]) -> Agent {
    Agent { agent_id: "default".into(), skills: latest(skills), ..Default::default() }
}

/// A task that makes the model load the skill.
fn load(name: &str) -> String {
    format!(r#"!load_skill {{"name": "{name}"}}"#)
}

#[track_caller]
fn assert_refused<T: Debug>(result: Result<T, Status>, code: Code, words: &str) {
    let status = result.unwrap_err();
    assert!(status.code() == code && status.message().contains(words), "{status:?}");
}
