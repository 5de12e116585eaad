// Generated from the rule lamb. Do not edit.
namespace fusedopt {

struct Stage0 : StageDefaults {
  static constexpr unsigned kReads = 0b1111;  // param, grad, exp_avg, exp_avg_sq
  static constexpr unsigned kWrites = 0b1100;  // exp_avg, exp_avg_sq
  static constexpr unsigned kHoldsSigned = 0b100;  // exp_avg
  static constexpr unsigned kHoldsSquares = 0b1000;  // exp_avg_sq
  static constexpr bool kAdvancesStep = true;
  static constexpr int kSlots = 4;
  static constexpr int kFirstScalar = 2;
  static constexpr int kSums = 2;
  static constexpr int kTerms = 2;

  struct Coefficients {
    float grad_factor_;
    float l2_;
    bool has_l2_;
    float beta1_;
    float gain_;
    float beta2_;
    float square_gain_;
    float inverse_root_;
    float eps_;
    float inverse_c1_;
    float decay_;
    bool has_decay_;
  };

  static FUSEDOPT_INLINE void per_tensor(const Scalars& tensor, Coefficients& k) {
    const double beta1_ = tensor.option(4);
    const double step_ = tensor.step();
    const double c1_ = 1.0 - powi(beta1_, step_);
    const double beta2_ = tensor.option(5);
    const double c2_ = 1.0 - powi(beta2_, step_);
    const double adam_w_mode_ = tensor.option(6);
    const double weight_decay_ = tensor.option(7);
    const double l2_ = select(adam_w_mode_ != 0.0, 0.0, weight_decay_);
    const double decay_ = select(adam_w_mode_ != 0.0, weight_decay_, 0.0);
    const double grad_averaging_ = tensor.option(8);
    const double gain_ = select(grad_averaging_ != 0.0, 1.0 - beta1_, 1.0);
    const double max_grad_norm_ = tensor.option(1);
    const double grad_norm_ = tensor.grad_norm();
    const double shared_ = grad_norm_ / max_grad_norm_;
    const double clipping_factor_ = 1.0 / select((1.0 < shared_) || (shared_ != shared_), shared_, 1.0);
    const double clip_ = select(max_grad_norm_ != 0.0, select(clipping_factor_ == clipping_factor_, clipping_factor_, 0.0), 1.0);
    const double tensor_grad_norm_ = tensor.tensor_grad_norm();
    const double max_tensor_grad_norm_ = tensor.option(3);
    const double padded_norm_ = tensor_grad_norm_ + 1e-06;
    const double own_clip_ = select(padded_norm_ <= max_tensor_grad_norm_, 1.0, select(max_tensor_grad_norm_ < padded_norm_, max_tensor_grad_norm_ / padded_norm_, 0.0));
    const double clip_2_ = select(max_tensor_grad_norm_ != 0.0, select((own_clip_ < clip_) || (own_clip_ != own_clip_), own_clip_, clip_), clip_);
    const double maximize_ = tensor.option(2);
    const double grad_scale_ = tensor.option(0);
    const double grad_factor_ = select(maximize_ != 0.0, clip_2_ * -1.0, clip_2_) / grad_scale_;
    const double square_gain_ = 1.0 - beta2_;
    const double bias_correction_ = tensor.option(9);
    const double inverse_c1_ = select(bias_correction_ != 0.0, 1.0 / c1_, 1.0);
    const double correction_ = select(bias_correction_ != 0.0, c2_, 1.0);
    const double eps_ = tensor.option(10);
    const double inverse_root_ = 1.0 / root(correction_);
    k.grad_factor_ = float(grad_factor_);
    k.l2_ = float(l2_);
    k.has_l2_ = l2_ != 0.0;
    k.beta1_ = float(beta1_);
    k.gain_ = float(gain_);
    k.beta2_ = float(beta2_);
    k.square_gain_ = float(square_gain_);
    k.inverse_root_ = float(inverse_root_);
    k.eps_ = float(eps_);
    k.inverse_c1_ = float(inverse_c1_);
    k.decay_ = float(decay_);
    k.has_decay_ = decay_ != 0.0;
  }

  static FUSEDOPT_INLINE void elementwise(const Coefficients& k, Floats* x, const Floats*, Floats* terms) {
    const Floats grad_ = x[1];
    const Floats scaled_grad_ = grad_ * k.grad_factor_;
    const Floats param_ = x[0];
    const Floats g_ = select(k.has_l2_, scaled_grad_ + k.l2_ * param_, scaled_grad_);
    const Floats exp_avg_ = x[2];
    const Floats new_exp_avg_ = k.beta1_ * exp_avg_ + k.gain_ * g_;
    const Floats exp_avg_sq_ = x[3];
    const Floats new_exp_avg_sq_ = k.beta2_ * exp_avg_sq_ + k.square_gain_ * g_ * g_;
    const Floats rms_ = root(new_exp_avg_sq_) * k.inverse_root_ + k.eps_;
    const Floats adam_ = new_exp_avg_ * k.inverse_c1_ / rms_;
    const Floats shared_ = select(k.has_decay_, adam_ + k.decay_ * param_, adam_);
    x[2] = new_exp_avg_;
    x[3] = new_exp_avg_sq_;
    terms[0] = param_ * param_;
    terms[1] = shared_ * shared_;
  }
};

struct Stage1 : StageDefaults {
  static constexpr unsigned kReads = 0b1101;  // param, exp_avg, exp_avg_sq
  static constexpr unsigned kWrites = 0b1;  // param
  static constexpr unsigned kHoldsSigned = 0b100;  // exp_avg
  static constexpr unsigned kHoldsSquares = 0b1000;  // exp_avg_sq
  static constexpr int kSlots = 4;
  static constexpr int kFirstScalar = 2;

  struct Coefficients {
    float inverse_root_;
    float eps_;
    float inverse_c1_;
    float decay_;
    bool has_decay_;
    float step_size_;
  };

  static FUSEDOPT_INLINE void per_tensor(const Scalars& tensor, Coefficients& k) {
    const double beta1_ = tensor.option(4);
    const double step_ = tensor.step();
    const double c1_ = 1.0 - powi(beta1_, step_);
    const double beta2_ = tensor.option(5);
    const double c2_ = 1.0 - powi(beta2_, step_);
    const double adam_w_mode_ = tensor.option(6);
    const double weight_decay_ = tensor.option(7);
    const double decay_ = select(adam_w_mode_ != 0.0, weight_decay_, 0.0);
    const double bias_correction_ = tensor.option(9);
    const double eps_ = tensor.option(10);
    const double value_ = tensor.sum(0);
    const double value_2_ = tensor.sum(1);
    const double param_norm_ = root(value_);
    const double adam_norm_ = root(value_2_);
    const double clamp_value_ = tensor.option(11);
    const double weight_norm_ = select((param_norm_ < clamp_value_) || (param_norm_ != param_norm_), param_norm_, clamp_value_);
    const double always_adapt_ = tensor.option(12);
    const bool adapts_ = (((weight_decay_ != 0.0) || (always_adapt_ != 0.0)) && (weight_norm_ != 0.0)) && (adam_norm_ != 0.0);
    const double ratio_ = select(adapts_, weight_norm_ / adam_norm_, 1.0);
    const double trust_clip_ = tensor.option(13);
    const double new_trust_ratio_ = select(trust_clip_ != 0.0, select((ratio_ < 1.0) || (ratio_ != ratio_), ratio_, 1.0), ratio_);
    const double lr_ = tensor.option(14);
    const double debias_ = tensor.option(15);
    const double adam_ = tensor.option(16);
    const double step_size_ = lr_ * select(debias_ != 0.0, root(c2_) / c1_, 1.0) * select(adam_ != 0.0, 1.0, new_trust_ratio_);
    const double inverse_c1_ = select(bias_correction_ != 0.0, 1.0 / c1_, 1.0);
    const double correction_ = select(bias_correction_ != 0.0, c2_, 1.0);
    const double inverse_root_ = 1.0 / root(correction_);
    k.inverse_root_ = float(inverse_root_);
    k.eps_ = float(eps_);
    k.inverse_c1_ = float(inverse_c1_);
    k.decay_ = float(decay_);
    k.has_decay_ = decay_ != 0.0;
    k.step_size_ = float(step_size_);
    tensor.scalar(kFirstScalar + 0) = weight_norm_;
    tensor.scalar(kFirstScalar + 1) = adam_norm_;
    tensor.scalar(kFirstScalar + 2) = new_trust_ratio_;
  }

  static FUSEDOPT_INLINE void elementwise(const Coefficients& k, Floats* x, const Floats*, Floats*) {
    const Floats param_ = x[0];
    const Floats exp_avg_sq_ = x[3];
    const Floats rms_ = root(exp_avg_sq_) * k.inverse_root_ + k.eps_;
    const Floats exp_avg_ = x[2];
    const Floats adam_ = exp_avg_ * k.inverse_c1_ / rms_;
    const Floats new_param_ = param_ - k.step_size_ * select(k.has_decay_, adam_ + k.decay_ * param_, adam_);
    x[0] = new_param_;
  }
};

FUSEDOPT_STAGE_KERNELS(Stage0, fusedopt_lamb_per_tensor_0, fusedopt_lamb_elementwise_0)
FUSEDOPT_STAGE_KERNELS(Stage1, fusedopt_lamb_per_tensor_1, fusedopt_lamb_elementwise_1)

}  // namespace fusedopt
