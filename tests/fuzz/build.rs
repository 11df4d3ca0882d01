//! Generates the API's messages as `shared/api` does, but without the gRPC stubs.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=../../proto");
    let protos = ["berth/v1/event.proto", "berth/v1/skill_service.proto"];
    let files = protox::compile(protos, ["../../proto"])?;
    Ok(prost_build::Config::new().btree_map(["."]).bytes(["."]).compile_fds(files)?)
}
