// Runs one task on Berth and prints the answer: go run . "TASK"
//
// It reads BERTH_SERVER, BERTH_API_KEY and BERTH_SERVER_CA, as the berth command does.
package main

import (
	"context"
	"crypto/rand"
	"encoding/hex"
	"fmt"
	"log"
	"net/url"
	"os"
	"time"

	berth "berth.dev/api/v1"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
)

const maxRetries = 120

func main() {
	log.SetFlags(0)
	if len(os.Args) != 2 {
		log.Fatal(`usage: go run . "TASK"`)
	}
	connection, err := connect()
	if err != nil {
		log.Fatal(err)
	}
	defer connection.Close()

	result, err := runTask(berth.NewSessionServiceClient(connection), os.Args[1])
	if err != nil {
		log.Fatal(err)
	}
	// A failed turn is a normal response, not a gRPC error.
	if !result.Success {
		log.Fatalf("%v: %s", result.StopReason, result.Error)
	}
	fmt.Println(result.Output)
}

func connect() (*grpc.ClientConn, error) {
	address := os.Getenv("BERTH_SERVER")
	if address == "" {
		address = "http://127.0.0.1:7420"
	}
	server, err := url.Parse(address)
	if err != nil || (server.Scheme != "http" && server.Scheme != "https") {
		return nil, fmt.Errorf("BERTH_SERVER is %q; write http://HOST:PORT or https://HOST:PORT", address)
	}
	if server.Scheme == "http" {
		return grpc.Dial(server.Host, grpc.WithInsecure())
	}
	trust := credentials.NewTLS(nil)
	if ca := os.Getenv("BERTH_SERVER_CA"); ca != "" {
		if trust, err = credentials.NewClientTLSFromFile(ca, ""); err != nil {
			return nil, err
		}
	}
	return grpc.Dial(server.Host, grpc.WithTransportCredentials(trust))
}

// Every attempt has the same request id, so the task runs once however often the server restarts.
func runTask(sessions berth.SessionServiceClient, task string) (*berth.RunTaskResponse, error) {
	id := make([]byte, 16)
	if _, err := rand.Read(id); err != nil {
		return nil, err
	}
	request := &berth.RunTaskRequest{Task: task, RequestId: hex.EncodeToString(id)}
	ctx := context.Background()
	if key := os.Getenv("BERTH_API_KEY"); key != "" {
		ctx = metadata.AppendToOutgoingContext(ctx, "authorization", "Bearer "+key)
	}
	for retries := 0; ; retries++ {
		result, err := sessions.RunTask(ctx, request)
		if status.Code(err) != codes.Unavailable || retries == maxRetries {
			return result, err
		}
		if retries == 0 {
			log.Printf("%v; trying again", err)
		}
		time.Sleep(time.Second)
	}
}
