// RUN: pir-opt --split-input-file --verify-diagnostics %s

// expected-error @+3 {{%7 is used before its definition}}
{
    (%0) = "pd_op.data" () {name:"x"} : () -> tensor<4xf32>
    (%1) = "pd_op.tanh" (%7) {} : (tensor<4xf32>) -> tensor<4xf32>
}

// -----

// expected-error @+3 {{%0 is defined twice}}
{
    (%0) = "pd_op.data" () {name:"x"} : () -> tensor<4xf32>
    (%0) = "pd_op.data" () {name:"x"} : () -> tensor<4xf32>
}

// -----

// expected-error @+3 {{is used as 8xf32, but it is defined as 4xf32}}
{
    (%0) = "pd_op.data" () {name:"x"} : () -> tensor<4xf32>
    (%1) = "pd_op.tanh" (%0) {} : (tensor<8xf32>) -> tensor<4xf32>
}

// -----

// expected-error @+3 {{1 operands have 0 types}}
{
    (%0) = "pd_op.data" () {name:"x"} : () -> tensor<4xf32>
    (%1) = "pd_op.tanh" (%0) {} : () -> tensor<4xf32>
}

// -----

// expected-error @+3 {{2 results have 1 types}}
{
    (%0) = "pd_op.data" () {name:"x"} : () -> tensor<4xf32>
    (%1, %2) = "pd_op.tanh" (%0) {} : (tensor<4xf32>) -> tensor<4xf32>
}

// -----

// expected-error @+3 {{the op is incomplete}}
{
    (%0) = "pd_op.data" () {name:"x"} : () -> tensor<4xf32>
    (%1) = "pd_op.tanh" (%0) {stop_gradi
}

// -----

// expected-error @+3 {{the op's types are incomplete}}
{
    (%0) = "pd_op.data" () {name:"x"} : () -> tensor<4xf32>
    (%1) = "pd_op.tanh" (%0) {} : (tensor<4x
}

// -----

// expected-error @+3 {{expected an op}}
{
    (%0) = "pd_op.data" () {name:"x"} : () -> tensor<4xf32>
    hello
}

// -----

// expected-error @+2 {{cannot read the type}}
{
    (%0) = "pd_op.data" () {name:"x"} : () -> tensor<4y8 f32>
}

// -----

// expected-error @+2 {{unknown dtype 'f31'}}
{
    (%0) = "pd_op.data" () {name:"x"} : () -> tensor<4xf31>
}

// -----

// expected-error @+2 {{cannot read the distribution}}
{
    (%0) = "pd_op.data" () {name:"x"} : () -> pd_dist.tensor<4xf32, mesh_shape:[2],process_ids:[0,1],dims:[0]>
}

// -----

// expected-error @+2 {{contradict dims_mappings}}
{
    (%0) = "pd_op.data" () {name:"x"} : () -> pd_dist.tensor<4xf32, mesh_shape:[2],process_ids:[0,1],dims_mappings:[0], placements:[Replicate()]>
}

// -----

// expected-error @+2 {{mesh axis 3 is out of range}}
{
    (%0) = "pd_op.data" () {name:"x"} : () -> pd_dist.tensor<4xf32, mesh_shape:[2],process_ids:[0,1],dims_mappings:[3]>
}

// -----

// expected-error @+2 {{is both shard(0) and partial(sum)}}
{
    (%0) = "pd_op.data" () {name:"x"} : () -> pd_dist.tensor<4xf32, mesh_shape:[2],process_ids:[0,1],dims_mappings:[0], partial(0,SUM)>
}

// -----

// expected-error @+2 {{is not a list of integers}}
{
    (%0) = "pd_op.data" () {name:"x"} : () -> pd_dist.tensor<4xf32, mesh_shape:[2],process_ids:[0,1],dims_mappings:[0-0]>
}

// -----

// expected-error @+2 {{is not a placement}}
{
    (%0) = "pd_op.data" () {name:"x"} : () -> pd_dist.tensor<4xf32, mesh_shape:[2],process_ids:[0,1],dims_mappings:[0], placements:[Shared()]>
}

// -----

// expected-error @+2 {{a bracket is not closed}}
{
    (%0) = "pd_op.data" () {name:"x",a:[[1} : () -> tensor<4xf32>
}

// -----

// expected-error @+2 {{the brackets do not match}}
{
    (%0) = "pd_op.data" () {name:"x",a:1]]} : () -> tensor<4xf32>
}

// -----

// expected-error @+2 {{expected name:value}}
{
    (%0) = "pd_op.data" () {name:"x",lonely} : () -> tensor<4xf32>
}

// -----

// expected-error @+2 {{cannot read the attribute value}}
{
    (%0) = "pd_op.data" () {name:"x",a:} : () -> tensor<4xf32>
}

// -----

// expected-error @+2 {{op_dist_attr has no mesh}}
{
    (%0) = "pd_op.data" () {name:"x",op_dist_attr:{chunk_id:-1}} : () -> tensor<4xf32>
}

// -----

// expected-error @+2 {{should be in braces}}
{
    (%0) = "pd_op.data" () {name:"x",op_dist_attr:{mesh:{shape:[1],process_ids:[0]},result(0):x}} : () -> tensor<4xf32>
}

// -----

// expected-error @+2 {{a list cannot hold a list}}
{
    (%0) = "pd_op.data" () {name:"x"} : () -> vec[vec[tensor<4xf32>]]
}

// -----

// expected-error @+2 {{the program has no closing brace}}
{
    (%0) = "pd_op.data" () {name:"x"} : () -> tensor<4xf32>

// -----

// expected-error @+5 {{the file holds 2 programs}}
{
    (%0) = "pd_op.data" () {name:"x"} : () -> tensor<4xf32>
}
{
    (%0) = "pd_op.data" () {name:"x"} : () -> tensor<4xf32>
}

// -----

// expected-error @+4 {{the region has 1 arguments, not 2}}
{
    (%0) = "pd_op.data" () {name:"x"} : () -> tensor<4xf32>
    (%1) = "pd_op.while" (cond=%0, inputs=%0) {
    ^%arg_0 {}, %arg_1 {}
    }
}
