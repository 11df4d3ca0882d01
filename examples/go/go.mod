// The stubs' import paths begin with berth.dev/api, so under this name they can live in ./api.
module berth.dev

go 1.19
