{
    (%0) = "pd_op.full" () {dtype:float32,persistable:[true],place:Place(undefined:0),shape:[1],value:0.05} : () -> tensor<1xf32>
    () = "builtin.shadow_output" (%0) {output_name:"learning_rate_0"} : (tensor<1xf32>) -> 
    (%1) = "pd_op.full" () {dtype:float32,persistable:[true],place:Place(undefined:0),shape:[3],value:0} : () -> tensor<3xf32>
    () = "builtin.shadow_output" (%1) {output_name:"w_velocity_0"} : (tensor<3xf32>) -> 
}
